"""Where each tensor of a state lies in a buffer, and how it gets there.

A buffer is a row of parts, each of which is a safetensors file. What other ranks may hold too has parts of its own, so
that replicas come out as the same bytes. Frozen weights come first, since they are written once, and the private part
comes last. Within a part, tensors that must be finite lie in one run for each dtype, so that one pass checks them all.
"""

from __future__ import annotations

import dataclasses
import itertools
import json
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from nccl_supervisor.ncclext.keep import dtensors, tree
from nccl_supervisor.ncclext.keep.parts import Header, Listed
from nccl_supervisor.ncclext.shared.keep_messages import whole_blocks

_LEAST_LARGE_BYTES = 1 << 20
_MOST_NAMED_VALUES = 16
_KIND = operator.attrgetter("dtype", "shape", "device")


@dataclasses.dataclass(frozen=True)
class Role:
    """What is known of one tensor."""

    is_weight: bool = False
    is_optimizer_state: bool = False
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


class Span(NamedTuple):
    """One part in a buffer. The private one goes on beyond `end`, with the description and the plain values."""

    kind: str
    name: str
    header: Header
    start: int
    end: int


class _PartKey(NamedTuple):
    """Sorts parts into their order."""

    is_private: bool
    changes: bool
    name: str
    kind: str


_PRIVATE = _PartKey(True, True, "private", "PRIVATE")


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
        leaves, names = list(tree.tensor_paths(form.skeleton)), list[str]()
        by_part: dict[_PartKey, list[Entry]] = {_PRIVATE: []}
        for leaf in dict.fromkeys(form.first_uses):
            (path, sharding), tensor, (dtype, shape, device) = leaves[leaf], parts.tensors[leaf], form.kinds[leaf]
            place = Place(dtype, shape, dense_stride(tensor), device, 0)
            entry = Entry(tree.name_of(path), leaf, role_of(path, tensor), place)
            by_part.setdefault(_part_of(entry, str(path[0]), sharding, names), []).append(entry)
        self.entries: list[Entry] = []
        self.spans: list[Span] = []
        self.size = self.frozen_size = 0
        self.finite_runs: list[tuple[torch.dtype, int, int]] = []
        for key, entries in sorted(by_part.items()):
            entries.sort(key=_run_of)
            self._add_part(key, entries, [_listed(entry, leaves[entry.leaf][1]) for entry in entries])
        self.frozen = [entry for entry in self.entries if entry.role.is_frozen]
        self.late = [entry for entry in self.entries if entry.role.can_wait]
        self.late_weights: dict[torch.dtype, list[Entry]] = {}
        for entry in filter(lambda each: each.role.is_weight, self.late):
            self.late_weights.setdefault(entry.place.dtype, []).append(entry)
        self.at_commit = [entry for entry in self.entries if not (entry.role.is_frozen or entry.role.can_wait)]
        self.gpus = list(dict.fromkeys(each.place.device for each in self.entries if each.place.device.type == "cuda"))
        self.description = _describe(form, self.entries, facts)

    def _add_part(self, key: _PartKey, entries: list[Entry], listed: list[Listed]) -> None:
        header, start = Header(listed, is_private=key.is_private), whole_blocks(self.size)
        self.size = start + header.size
        for (_, _, must_be_finite), run in itertools.groupby(entries, key=_run_of):
            run_start = self.size
            for entry in run:
                self.entries.append(entry._replace(place=entry.place._replace(offset=self.size)))
                self.size += entry.place.size
            if must_be_finite:
                self.finite_runs.append((self.entries[-1].place.dtype, run_start, self.size))
        self.spans.append(Span(key.kind, key.name, header, start, self.size))
        if not key.changes:
            self.frozen_size = whole_blocks(self.size)


def _part_of(entry: Entry, value: str, sharding: str, names: list[str]) -> _PartKey:
    """`names` gathers the values that have parts of their own."""
    if sharding and not dtensors.Shard.read(sharding).is_replica:
        kind = "SHARDS"
    elif entry.role.is_weight or entry.role.is_optimizer_state:
        kind = "WEIGHTS"
    elif entry.place.size >= _LEAST_LARGE_BYTES:
        kind = "OTHER"
    else:
        return _PRIVATE
    if value not in names and len(names) < _MOST_NAMED_VALUES:
        names.append(value)
    return _PartKey(False, not entry.role.is_frozen, value if value in names else "further values", kind)


def _run_of(entry: Entry) -> tuple[int, str, bool]:
    """With the widest dtype first, every tensor is aligned."""
    return -entry.place.dtype.itemsize, str(entry.place.dtype), entry.role.must_be_finite


def _listed(entry: Entry, sharding: str) -> Listed:
    shard = dtensors.Shard.read(sharding) if sharding else None
    notes: dict[str, object] = {"whole": shard.shape, "start": shard.start} if shard and not shard.is_replica else {}
    return Listed(entry.name, entry.place.dtype, entry.place.shape, entry.place.stride, notes)


class StoredLayout:
    """A layout's description, read again."""

    def __init__(self, description: bytes) -> None:
        self.skeleton, table = tree.from_bytes(description)
        self.facts, rows, self.first_uses = json.loads(table)
        self.places = {
            leaf: Place(getattr(torch, dtype), torch.Size(shape), tuple(stride), torch.device(device), offset)
            for leaf, dtype, shape, stride, device, offset in rows
        }
        self.leaves = list(tree.tensor_paths(self.skeleton))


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
