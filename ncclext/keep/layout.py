"""Where each tensor of a state lies in a buffer, and how it gets there.

Frozen weights come first, since they are written once. Tensors that must be finite follow, each dtype in one run with
no gaps, so that one pass checks them all.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nccl_supervisor.ncclext.keep import tree

_RUN_ALIGNMENT = 256
_KIND = operator.attrgetter("dtype", "shape", "device")


@dataclasses.dataclass(frozen=True)
class Role:
    """What is known of one tensor."""

    is_weight: bool = False
    is_frozen: bool = False  # It is copied only if it has changed.
    must_be_finite: bool = False
    can_wait: bool = False  # Nothing but an optimizer's next step changes it, so it is copied in the background.


class Place(NamedTuple):
    """One tensor in a buffer. It has no gaps, and keeps the order of its dimensions in memory."""

    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    device: torch.device
    offset: int

    @property
    def size(self) -> int:
        return self.shape.numel() * self.dtype.itemsize


class Entry(NamedTuple):
    """One tensor of the state. Tied tensors are one entry."""

    name: str
    leaf: int  # Its index in `Parts.tensors`.
    role: Role
    place: Place


class Form(NamedTuple):
    """All that a layout follows from. It is worked out for each snapshot, so it has to be cheap."""

    skeleton: tree.Skeleton
    kinds: list[tuple[torch.dtype, torch.Size, torch.device]]
    strides: list[tuple[int, ...]]
    first_uses: list[int]  # For each leaf, the first one that is the same memory.

    @classmethod
    def of(cls, parts: tree.Parts) -> Form:
        kinds, strides = list(map(_KIND, parts.tensors)), list(map(torch.Tensor.stride, parts.tensors))
        addresses, first_uses = list(map(torch.Tensor.data_ptr, parts.tensors)), list(range(len(kinds)))
        if len(set(addresses)) < len(addresses):
            first: dict[object, int] = {}
            first_uses = list(map(first.setdefault, zip(addresses, kinds, strides, strict=True), first_uses))
        return cls(parts.skeleton, kinds, strides, first_uses)


class Layout:
    """The entries in the order of their offsets, and a description from which a snapshot can be read again."""

    def __init__(
        self, form: Form, parts: tree.Parts, role_of: Callable[[tuple[object, ...], torch.Tensor], Role], facts: object
    ) -> None:
        """`facts` are stored with the description, and must suit JSON."""
        self.form = form
        paths = [path for path, _ in tree.tensor_paths(form.skeleton)]
        roles = {leaf: role_of(paths[leaf], parts.tensors[leaf]) for leaf in dict.fromkeys(form.first_uses)}

        def run(leaf: int) -> tuple[bool, bool, str]:
            role = roles[leaf]
            return not role.is_frozen, not role.must_be_finite, "" if role.is_frozen else str(form.kinds[leaf][0])

        self.entries: list[Entry] = []
        self.size = self.frozen_size = 0
        self.finite_runs: list[tuple[torch.dtype, int, int]] = []
        for _, leaves in itertools.groupby(sorted(roles, key=run), key=run):
            start = self.size = -(-self.size // _RUN_ALIGNMENT) * _RUN_ALIGNMENT
            for leaf in leaves:
                dtype, shape, device = form.kinds[leaf]
                place = Place(dtype, shape, dense_stride(parts.tensors[leaf]), device, self.size)
                self.entries.append(Entry(tree.name_of(paths[leaf]), leaf, roles[leaf], place))
                self.size += place.size
            if self.entries[-1].role.is_frozen:
                self.frozen_size = self.size
            elif self.entries[-1].role.must_be_finite:
                self.finite_runs.append((dtype, start, self.size))
        self.frozen = [entry for entry in self.entries if entry.role.is_frozen]
        self.late = [entry for entry in self.entries if entry.role.can_wait]
        self.late_weights: dict[torch.dtype, list[Entry]] = {}
        for entry in filter(lambda each: each.role.is_weight, self.late):
            self.late_weights.setdefault(entry.place.dtype, []).append(entry)
        self.at_commit = [entry for entry in self.entries if not (entry.role.is_frozen or entry.role.can_wait)]
        self.gpus = list(dict.fromkeys(each.place.device for each in self.entries if each.place.device.type == "cuda"))
        self.description = _describe(form, self.entries, facts)


class StoredLayout:
    """A layout's description, read again."""

    def __init__(self, description: bytes) -> None:
        self.skeleton, table = tree.from_bytes(description)
        self.facts, rows, self.first_uses = json.loads(table)
        self.places = {
            leaf: Place(getattr(torch, dtype), torch.Size(shape), tuple(stride), torch.device(device), offset)
            for leaf, dtype, shape, stride, device, offset in rows
        }


def dense_stride(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its own strides, unless it has gaps or overlaps."""
    if tensor.is_contiguous():
        return tensor.stride()
    stride, step = list(tensor.stride()), 1
    for dimension in sorted(range(tensor.dim()), key=tensor.stride):
        if tensor.shape[dimension] > 1:
            stride[dimension] = step
            step *= tensor.shape[dimension]
    return tuple(stride)


def flat(tensor: torch.Tensor) -> torch.Tensor:
    """A dense tensor's elements in the order of their addresses."""
    return tensor.as_strided((tensor.numel(),), (1,))


def _describe(form: Form, entries: Sequence[Entry], facts: object) -> bytes:
    def row(leaf: int, place: Place) -> list[Any]:
        dtype = str(place.dtype).removeprefix("torch.")
        return [leaf, dtype, place.shape, place.stride, str(place.device), place.offset]

    # As JSON, because torch's safe unpickler is written in Python and would take longer than the tensors do.
    table = json.dumps([facts, [row(entry.leaf, entry.place) for entry in entries], form.first_uses])
    return tree.to_bytes((tree.with_shared_nodes(form.skeleton), table))
