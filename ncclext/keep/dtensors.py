"""DTensors, as FSDP2 and tensor parallelism make them. A rank keeps its own shard, and no collective is needed."""

from __future__ import annotations

import json
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch

# By the id of a DTensor's spec, which its copies share. Working it out for each snapshot would cost more than the rest.
_descriptions: dict[int, str] = {}


def is_dtensor(value: object) -> bool:
    return type(value) is getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", None)


def local(tensor: Any) -> torch.Tensor:
    """The shard, or a plain tensor as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor  # type: ignore[no-any-return]


def describe(tensor: Any) -> str:
    """Its mesh and placements, and the whole tensor's shape and strides."""
    spec = tensor._spec
    if id(spec) not in _descriptions:
        _descriptions[id(spec)] = json.dumps([_sharding(tensor), list(tensor.shape), tensor.stride()])
        weakref.finalize(spec, _descriptions.pop, id(spec))
    return _descriptions[id(spec)]


def _sharding(tensor: Any) -> str:
    mesh = tensor.device_mesh
    return f"{tensor.placements} over {mesh.mesh_dim_names or 'a mesh'} of shape {tuple(mesh.shape)}"


class Shardings:
    """The meshes and placements of the script's tensors. Restored shards are given the same ones."""

    def __init__(self, tensors: Iterable[Any]) -> None:
        self._examples = {json.loads(describe(tensor))[0]: tensor for tensor in tensors if is_dtensor(tensor)}

    def lacks(self, description: str) -> str:
        """The sharding, if no tensor of the script has it."""
        sharding: str = json.loads(description)[0]
        return "" if sharding in self._examples else sharding

    def make(self, shard: torch.Tensor, description: str) -> object:
        sharding, shape, stride = json.loads(description)
        example = self._examples[sharding]
        return type(example).from_local(
            shard, example.device_mesh, example.placements, shape=torch.Size(shape), stride=tuple(stride)
        )
