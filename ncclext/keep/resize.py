"""Restores a state that another number of ranks has kept.

Every new rank starts from the snapshot of the same old rank, and takes its shards from whichever ranks had them. A
value that may be a rank's own is restored only if a second old rank had the same.
"""

from __future__ import annotations

from typing import Any

import torch

from nccl_supervisor.ncclext.keep import dtensors, tree
from nccl_supervisor.ncclext.keep.layout import Place
from nccl_supervisor.ncclext.keep.restore import compare_fixed, compare_signatures
from nccl_supervisor.ncclext.keep.state import State, plain_mode
from nccl_supervisor.ncclext.keep.stored import MismatchError, StoredRank, StoredStep
from nccl_supervisor.ncclext.keep.values import Dict, WhenResized, tensor_text


class ResizedSnapshot:
    """The values that will be restored, and the pieces of this rank's new shards."""

    def __init__(self, step: StoredStep, state: State, live: tree.Parts) -> None:
        self._state, self._stored = state, step.rank(0)
        if name := step.differing_weights():
            raise MismatchError(f"the world size has changed, and the ranks held different parts of {name}")
        if why := next(filter(None, (value.why_not_resizable() for value in state.values.values())), ""):
            raise MismatchError(f"the world size has changed, and {why}")
        compare_signatures(self._stored, state)
        leaves, shards = list(tree.tensor_paths(live.skeleton)), iter(live.dtensors)
        self._live = {
            path: next(shards) if sharding else tensor
            for (path, sharding), tensor in zip(leaves, live.tensors, strict=True)
        }
        self._device = next((each.device for each in live.tensors if each.is_cuda), torch.device("cpu"))
        self._parameters = {name: list(value.parameters()) for name, value in state.values.items()}
        then = {
            path: tensor_text(dtensors.Shard.read(sharding).shape if sharding else place.shape, place.dtype)
            for path, (place, sharding) in self._stored.places.items()
        }
        compare_fixed(then, {path: tensor_text(each.shape, each.dtype) for path, each in self._live.items()}, state)
        self._pieces: dict[tree.Path, tuple[Any, list[tuple[Any, torch.Tensor]]]] = {}
        for path, (place, sharding) in self._stored.places.items():
            self._find(step, path, place, sharding)
        tree.check_saved(self._stored.layout.skeleton, iter(self._stored.plains))
        self._unlike = _unlike(self._stored, step.rank(len(step.ranks) - 1))

    def load(self) -> None:
        with plain_mode():
            states = self._stored.assemble(self._make)
            for name, value in self._state.values.items():
                if isinstance(value, Dict):
                    self._load_dict(name, value, states[name])
                elif self._is_restored(name):
                    value.load(states[name])
        self._state.lessons.masks = set(self._stored.masks)

    def _is_restored(self, name: object) -> bool:
        rule = self._state.values[str(name)].when_resized
        return rule == WhenResized.ALWAYS or (rule == WhenResized.IF_ALIKE and (name,) not in self._unlike)

    def _find(self, step: StoredStep, path: tree.Path, place: Place, sharding: str) -> None:
        """Raises now whatever reading this tensor can raise."""
        if sharding:
            example = self._example(path, dtensors.Shard.read(sharding).shape)
            if (start := dtensors.Shard.read(dtensors.describe(example)).start) is None:
                raise MismatchError(f"{tree.name_of(path)} is sharded in a way that cannot be resized")
            self._pieces[path] = example, step.pieces(path, start, dtensors.local(example).shape)
        else:
            self._stored.view(place)

    def _example(self, path: tree.Path, shape: list[int]) -> Any:
        """A tensor of the script's that is sharded as this one will be. A fresh optimizer has only its parameters."""
        example, name = self._live.get(path), str(path[0])
        if example is None and self._state.values[name].optimizer and path[1] == "state" and isinstance(path[2], int):
            example = self._parameters[name][path[2]]
        if example is None or not dtensors.is_dtensor(example) or list(example.shape) != shape:
            raise MismatchError(f"{tree.name_of(path)} was sharded, and nothing shows how to shard it now")
        return example

    def _make(self, path: tree.Path, place: Place, sharding: str) -> Any:
        """A model's own tensors are filled, since the GPU may have no room for a second one."""
        value = self._state.values[str(path[0])]
        is_own = value.is_fixed and self._is_restored(path[0]) and "_extra_state" not in tree.name_of(path)
        if not sharding:
            view, device = self._stored.view(place), self._device if place.device.type == "cuda" else place.device
            return self._live[path].copy_(view) if is_own else view.to(device, copy=True)
        example, pieces = self._pieces[path]
        shard = dtensors.local(example) if is_own else torch.empty_like(dtensors.local(example), dtype=place.dtype)
        for index, piece in pieces:
            shard[index] = piece
        return dtensors.like(example, shard, dtensors.Shard.read(sharding))

    def _load_dict(self, name: str, value: Dict, state: dict[object, Any]) -> None:
        merged = dict(value.target)
        for key, kept in state.items():
            own: Any = merged.get(key)
            if (name, key) in self._unlike:
                continue
            fits = torch.is_tensor(own) and torch.is_tensor(kept) and (own.shape, own.dtype) == (kept.shape, kept.dtype)
            merged[key] = own.copy_(kept) if fits else kept
        value.load(merged)


def _unlike(first: StoredRank, second: StoredRank) -> set[tree.Path]:
    """The values that differ between two ranks, and the keys at which they do. Only private parts are read."""
    ours, theirs, absent = _leaves(first), _leaves(second), object()
    pairs = ((path, ours.get(path, absent), theirs.get(path, absent)) for path in ours.keys() | theirs.keys())
    differing = (path for path, one, other in pairs if one != other and repr(one) != repr(other))  # NaN is like NaN.
    return {path[:length] for path in differing for length in (1, 2)}


def _leaves(stored: StoredRank) -> dict[tree.Path, object]:
    leaves: dict[tree.Path, object] = dict(zip(tree.plain_paths(stored.layout.skeleton), stored.plains, strict=True))
    for path, (place, _) in stored.places.items():
        part = stored.part_at(place)
        if part["kind"] == "PRIVATE":
            leaves[path] = place.shape, place.dtype, stored.buffer.read(place.offset, place.size)
        elif part["kind"] != "SHARDS":  # Those differ by right.
            leaves[path] = part["digest"]
    return leaves
