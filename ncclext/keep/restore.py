"""Checks a rank's own snapshot against the script's objects without changing any, and then loads it."""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import torch

from nccl_supervisor.ncclext.keep import cores, dtensors, tree, upload
from nccl_supervisor.ncclext.keep.layout import Place, dense_stride
from nccl_supervisor.ncclext.keep.state import State, plain_mode
from nccl_supervisor.ncclext.keep.stored import MismatchError, StoredRank
from nccl_supervisor.ncclext.keep.tree import Path
from nccl_supervisor.ncclext.keep.values import tensor_text


class CheckedSnapshot:
    """This rank's own snapshot, which fits, with the script's tensors that it will go into."""

    def __init__(self, stored: StoredRank, state: State, live: tree.Parts) -> None:
        self.buffer, self._layout, self._leaves = stored.buffer, stored.layout, stored.layout.leaves
        self._plains, self._masks = stored.plains, stored.masks
        self._state = state
        if (then := self._layout.facts["place"]) != (now := state.facts()["place"]):
            raise MismatchError(f"the state was kept as {then}, and this is {now}")
        compare_signatures(stored, state)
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
        compare_fixed(_described(kept), _described(self._live), self._state)
        for path, sharding in kept:
            if sharding and (lacking := self._shardings.lacks(sharding)):
                raise MismatchError(f"{tree.name_of(path)} was sharded as {lacking}, and no parameter is")
        # The rank may have another GPU now. Where the script has the same tensor, that shows which.
        moves = ((place.device, self._live[leaf].device) for leaf, place in kept.items() if leaf in self._live)
        self._devices = {then: now for then, now in moves if then.type == "cuda"}
        for (path, _), place in kept.items():
            device = self._devices.get(place.device, place.device)
            if device.type == "cuda" and device.index >= torch.cuda.device_count():
                raise MismatchError(f"{tree.name_of(path)} was on {device}, which is gone")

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
            device = self._devices.get(place.device, place.device)
            targets[leaf] = torch.empty_strided(place.shape, place.stride, dtype=place.dtype, device=device)
        return targets


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _can_take(tensor: torch.Tensor, place: Place) -> bool:
    alike = (tensor.shape, tensor.dtype, tensor.stride()) == (place.shape, place.dtype, place.stride)
    return alike and tensor.stride() == dense_stride(tensor)


def _described(tensors: Mapping[tuple[Path, str], Place | torch.Tensor]) -> dict[Path, str]:
    def text(tensor: Place | torch.Tensor, sharding: str) -> str:
        if not sharding:
            return tensor_text(tensor.shape, tensor.dtype)
        whole = dtensors.Shard.read(sharding)
        return f"{tensor_text(tensor.shape, tensor.dtype)} of {whole.shape}, as {whole.sharding}"

    return {path: text(tensor, sharding) for (path, sharding), tensor in tensors.items()}


def compare_fixed(then: Mapping[Path, str], now: Mapping[Path, str], state: State) -> None:
    """Each tensor is given in words. Only those of fixed values count."""
    for path in {**now, **then}:
        name = tree.name_of(path)
        if then.get(path) != now.get(path) and state.values[str(path[0])].is_fixed and "_extra_state" not in name:
            raise MismatchError(f"{name} was {then.get(path, 'absent')} and is {now.get(path, 'absent')}")


def compare_signatures(stored: StoredRank, state: State) -> None:
    then, now = stored.layout.facts["signatures"], state.facts()["signatures"]
    for name in {**now, **then}:
        for before, after in itertools.zip_longest(then.get(name, ()), now.get(name, ()), fillvalue="absent"):
            if before != after:
                raise MismatchError(f"{name} was {before} and is {after}")
