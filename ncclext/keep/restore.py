"""Checks a snapshot against the script's objects without changing any, and then loads it."""

from __future__ import annotations

import itertools
import shlex
from collections.abc import Mapping
from typing import Any

import torch

from nccl_supervisor.ncclext.keep import cores, dtensors, tree, upload
from nccl_supervisor.ncclext.keep.buffer import Buffer
from nccl_supervisor.ncclext.keep.layout import Place, StoredLayout, dense_stride
from nccl_supervisor.ncclext.keep.state import State, plain_mode
from nccl_supervisor.ncclext.keep.values import tensor_text
from nccl_supervisor.ncclext.shared.keep_messages import Sealed

Path = tuple[object, ...]


class MismatchError(Exception):
    """The snapshot is not one that this script can take up."""


class CheckedSnapshot:
    """A snapshot that fits, with the script's tensors that it will go into."""

    def __init__(self, sealed: Sealed, file: int, state: State, live: tree.Parts) -> None:
        self.sealed = sealed
        self.buffer = Buffer(file, sealed["size"])
        self._state = state
        with cores.spread(sealed["size"], beside_training=False):
            if self.buffer.checksum(sealed["size"]) != sealed["checksum"]:
                raise MismatchError("the kept state does not match its checksum")
        description, plains = self.buffer.read_rest()
        self._layout = StoredLayout(description)
        self._plains, self._masks = tree.from_bytes(plains)
        _compare_facts(self._layout.facts, state.facts())
        self._leaves = list(tree.tensor_paths(self._layout.skeleton))
        self._live = dict(zip(tree.tensor_paths(live.skeleton), live.tensors, strict=True))
        parameters = (parameter for value in state.values.values() for parameter in value.parameters())
        self._shardings = dtensors.Shardings([*live.dtensors, *parameters] if any(s for _, s in self._leaves) else ())
        self._compare_tensors()
        tree.check_saved(self._layout.skeleton, iter(self._plains))

    def load(self) -> None:
        """No object is given a view of the buffer: `load_state_dict` may keep what it gets."""
        with plain_mode():
            targets = self._targets()
            with cores.spread(self.buffer.size, beside_training=False):
                upload.fill(self.buffer, [(place, targets[leaf]) for leaf, place in self._layout.places.items()])
            leaves = (targets[first] for first in self._layout.first_uses)
            states = tree.assemble(self._layout.skeleton, leaves, iter(self._plains), self._shardings.make)
            for name, value in sorted(self._state.values.items(), key=lambda pair: pair[1].is_loaded_last):
                value.load(states[name])
        self._state.lessons.masks = set(self._masks)

    def _compare_tensors(self) -> None:
        places = (self._layout.places[first] for first in self._layout.first_uses)
        kept = dict(zip(self._leaves, places, strict=True))
        then, now = self._fixed_tensors(kept), self._fixed_tensors(self._live)
        for name in {**now, **then}:
            if then.get(name) != now.get(name):
                raise MismatchError(f"{name} was {then.get(name, 'absent')} and is {now.get(name, 'absent')}")
        for (path, sharding), place in kept.items():
            if sharding and (lacking := self._shardings.lacks(sharding)):
                raise MismatchError(f"{tree.name_of(path)} was sharded as {lacking}, and no parameter is")
            if place.device.type == "cuda" and place.device.index >= torch.cuda.device_count():
                raise MismatchError(f"{tree.name_of(path)} was on {place.device}, which is gone")

    def _fixed_tensors(self, tensors: Mapping[tuple[Path, str], Place | torch.Tensor]) -> dict[str, str]:
        return {
            tree.name_of(path): f"{tensor_text(tensor.shape, tensor.dtype)} {sharding}".strip()
            for (path, sharding), tensor in tensors.items()
            if self._state.values[str(path[0])].is_fixed and "_extra_state" not in tree.name_of(path)
        }

    def _targets(self) -> dict[int, torch.Tensor]:
        """The script's own tensors where it has them, since the GPU may have no room for a second model."""
        values, places = self._state.values, self._layout.places
        owned = {
            _storage(tensor) for (path, _), tensor in self._live.items() if not values[str(path[0])].may_borrow_tensors
        }
        targets, taken = {}, set()
        for leaf, first in zip(self._leaves, self._layout.first_uses, strict=True):
            value, own = values[str(leaf[0][0])], self._live.get(leaf)
            if first in targets or own is None or not value.is_filled_in_place or not _can_take(own, places[first]):
                continue
            if own.data_ptr() not in taken and not (value.may_borrow_tensors and _storage(own) in owned):
                taken.add(own.data_ptr())
                targets[first] = own
        for leaf in places.keys() - targets.keys():
            place = places[leaf]
            targets[leaf] = torch.empty_strided(place.shape, place.stride, dtype=place.dtype, device=place.device)
        return targets


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _can_take(tensor: torch.Tensor, place: Place) -> bool:
    alike = (tensor.shape, tensor.dtype, tensor.stride()) == (place.shape, place.dtype, place.stride)
    return alike and tensor.stride() == dense_stride(tensor)


def _compare_facts(then: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    if then["place"] != now["place"]:
        raise MismatchError(f"the state was kept as {then['place']}, and this is {now['place']}")
    if then["command"] != now["command"]:
        raise MismatchError(f"the state was kept by another command: {shlex.join(then['command'])}")
    for name in {**now["signatures"], **then["signatures"]}:
        signatures = then["signatures"].get(name, ()), now["signatures"].get(name, ())
        for before, after in itertools.zip_longest(*signatures, fillvalue="absent"):
            if before != after:
                raise MismatchError(f"{name} was {before} and is {after}")
