"""DTensors, as FSDP2 and tensor parallelism make them. A rank keeps its own shard, and no collective is needed."""

from __future__ import annotations

import json
import sys
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch

# By the id of a DTensor's spec, which its copies share. Working it out for each snapshot would cost more than the rest.
_descriptions: dict[int, str] = {}


class Shard(NamedTuple):
    """What `describe` gives, read again."""

    sharding: str
    shape: list[int]  # Of the whole tensor, like `stride`.
    stride: list[int]
    start: list[int] | None = None  # Where this rank's piece begins in it. None if that is not a simple block.
    is_replica: bool = False  # Each rank has all of it.

    @classmethod
    def read(cls, description: str) -> Shard:
        return cls(*json.loads(description))


def is_dtensor(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def local(tensor: Any) -> torch.Tensor:
    """The shard, or a plain tensor as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[no-any-return]


def describe(tensor: Any) -> str:
    """A `Shard`, as text."""
    spec = tensor._spec
    if id(spec) not in _descriptions:
        splits = _splits(tensor)
        shard = Shard(_sharding(tensor), list(tensor.shape), tensor.stride(), _start(tensor, splits), not splits)
        _descriptions[id(spec)] = json.dumps(shard)
        weakref.finalize(spec, _descriptions.pop, id(spec))
    return _descriptions[id(spec)]


def mesh_with_replicas(tensor: Any) -> Any:
    """Its mesh, if it is replicated along the first of several dimensions, as under HSDP.

    Tensor parallelism replicates too, but there each rank computes the gradient for itself.
    """
    is_replicated = is_dtensor(tensor) and len(tensor.placements) > 1 and tensor.placements[0].is_replicate()
    return tensor.device_mesh if is_replicated else None


def first_dimension(mesh: Any) -> tuple[int, ...]:
    """The ranks that have this rank's place in all other dimensions."""
    return tuple(torch.distributed.get_process_group_ranks(mesh.get_group(0))) if mesh.get_coordinate() else ()


def _sharding(tensor: Any) -> str:
    mesh = tensor.device_mesh
    return f"{tensor.placements} over {mesh.mesh_dim_names or 'a mesh'} of shape {tuple(mesh.shape)}"


def _splits(tensor: Any) -> list[tuple[Any, int, int]]:
    """Each placement that divides the tensor, with the number of pieces and which is ours, in the order of dividing."""
    mesh = tensor.device_mesh
    along = zip(tensor.placements, mesh.shape, mesh.get_coordinate() or (), strict=False)
    splits = [each for each in along if each[1] > 1 and not each[0].is_replicate()]
    # FSDP2's strided shard divides what tensor parallelism has left, though it is listed first.
    return sorted(splits, key=lambda each: hasattr(each[0], "split_factor"))


def _start(tensor: Any, splits: list[tuple[Any, int, int]]) -> list[int] | None:
    spans = [range(size) for size in tensor.shape]
    for placement, count, index in splits:
        if not hasattr(placement, "dim"):
            return None
        piece = -(-len(spans[placement.dim]) // count)
        spans[placement.dim] = spans[placement.dim][index * piece : (index + 1) * piece]
    return [span.start for span in spans] if tuple(map(len, spans)) == local(tensor).shape else None


class Shardings:
    """The meshes and placements of the script's tensors. Restored shards are given the same ones."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._examples = {Shard.read(describe(each)).sharding: each for each in tensors if is_dtensor(each)}

    def lacks(self, description: str) -> str:
        """The sharding, if no tensor of the script has it."""
        sharding = Shard.read(description).sharding
        return "" if sharding in self._examples else sharding

    def make(self, shard: torch.Tensor, description: str) -> object:
        whole = Shard.read(description)
        return like(self._examples[whole.sharding], shard, whole)


def like(example: Any, shard: torch.Tensor, whole: Shard) -> Any:
    mesh, placements = example.device_mesh, example.placements
    return type(example).from_local(shard, mesh, placements, shape=torch.Size(whole.shape), stride=tuple(whole.stride))
