"""Opens snapshots for reading, wherever they lie. No part is used before its bytes have been checked."""

from __future__ import annotations

import bisect
import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from nccl_supervisor.ncclext.keep import cores, dtensors, tree
from nccl_supervisor.ncclext.keep.buffer import Buffer
from nccl_supervisor.ncclext.keep.layout import Place, StoredLayout
from nccl_supervisor.ncclext.shared.keep_dir import DamagedError, StepFolder
from nccl_supervisor.ncclext.shared.keep_messages import Part, Sealed, offsets

# Gives a part's file, its offset in there, and what to call it in a message.
OpenPart = Callable[[Part], contextlib.AbstractContextManager[tuple[int, int, str]]]


class MismatchError(Exception):
    """The snapshot is not one that this script can take up."""


class StoredRank:
    """One rank's snapshot. If it is put together from parts, each is mapped when it is first needed."""

    def __init__(self, buffer: Buffer, parts: list[Part], open_part: OpenPart | None) -> None:
        self.buffer, self.parts = buffer, parts
        self._open_part = open_part
        self._starts = offsets(part["size"] for part in parts)
        self._unmapped = set(range(len(parts)))
        self._need(len(parts) - 1)
        description, self._plain_bytes = buffer.read_rest()
        self.layout = StoredLayout(description)
        self.places = {  # With their shardings.
            path: (self.layout.places[first], sharding)
            for (path, sharding), first in zip(self.layout.leaves, self.layout.first_uses, strict=True)
        }

    @classmethod
    def in_buffer(cls, sealed: Sealed, file: int) -> StoredRank:
        buffer = Buffer.of_file(file, sealed["size"])
        with cores.spread(buffer.size, beside_training=False):
            if buffer.checksum() != sealed["checksum"]:
                raise MismatchError("the kept state does not match its checksum")
        return cls(buffer, [], None)

    @property
    def plains(self) -> list[object]:
        return self._unpickled[0]

    @property
    def masks(self) -> list[str]:
        return self._unpickled[1]

    def need_all(self) -> None:
        for number in range(len(self.parts)):
            self._need(number)

    def part_at(self, place: Place) -> Part:
        return self.parts[self._number_at(place)]

    def view(self, place: Place) -> torch.Tensor:
        if place.size:
            self._need(self._number_at(place))
        return self.buffer.view(place)

    def assemble(self, tensor_at: Callable[[tree.Path, Place, str], Any]) -> dict[str, Any]:
        """The state of each value. `tensor_at` is asked once for tensors that are tied."""
        made: dict[int, Any] = {}
        for (path, sharding), first in zip(self.layout.leaves, self.layout.first_uses, strict=True):
            if first not in made:
                made[first] = tensor_at(path, self.layout.places[first], sharding)
        tensors = (made[first] for first in self.layout.first_uses)
        states: dict[str, Any] = tree.assemble(self.layout.skeleton, tensors, iter(self.plains), lambda each, _: each)
        return states

    @functools.cached_property
    def _unpickled(self) -> tuple[list[object], list[str]]:
        plains, masks = tree.from_bytes(self._plain_bytes)
        return plains, masks

    def _number_at(self, place: Place) -> int:
        return min(bisect.bisect_right(self._starts, place.offset), len(self.parts)) - 1

    def _need(self, number: int) -> None:
        if self._open_part is None or number not in self._unmapped:
            return
        part, start = self.parts[number], self._starts[number]
        with self._open_part(part) as (file, offset, name), cores.spread(part["size"], beside_training=False):
            self.buffer.map_part(start, part["size"], file, offset)
            if self.buffer.digest(start, part["size"]) != part["digest"]:
                raise DamagedError(f"{name} does not match its checksum")
        self._unmapped.remove(number)


class StoredStep:
    """The snapshots of several ranks at one step."""

    def __init__(self, ranks: list[list[Part]], open_part: OpenPart) -> None:
        self.ranks = ranks
        self._open_part = open_part
        self._opened: dict[int, StoredRank] = {}
        # One rank for each set of shards.
        by_shards = {tuple(_digests(parts, "SHARDS")): rank for rank, parts in reversed(list(enumerate(ranks)))}
        self._shard_holders = sorted(by_shards.values())

    @classmethod
    def in_folder(cls, folder: StepFolder) -> StoredStep:
        @contextlib.contextmanager
        def open_part(part: Part) -> Iterator[tuple[int, int, str]]:
            path = folder.file_of(part)
            with open(path, "rb") as file:
                if (size := os.fstat(file.fileno()).st_size) != part["size"]:  # To read past its end would kill us.
                    raise DamagedError(f"{path} has {size:,} bytes, and should have {part['size']:,}")
                yield file.fileno(), 0, str(path)

        return cls(folder.read_ranks(), open_part)

    @classmethod
    def in_files(cls, ranks: list[list[Part]], files: Mapping[str, tuple[int, int]]) -> StoredStep:
        """`files` has a descriptor and an offset for each digest."""
        return cls(ranks, lambda part: contextlib.nullcontext((*files[part["digest"]], f"the kept {part['name']}")))

    def rank(self, number: int) -> StoredRank:
        if number not in self._opened:
            parts = self.ranks[number]
            self._opened[number] = StoredRank(Buffer.of_parts(parts), parts, self._open_part)
        return self._opened[number]

    def differing_weights(self) -> str:
        """The name of a value whose weights are neither sharded as DTensors nor alike on all ranks."""
        own = _digests(self.ranks[0], "WEIGHTS")
        odd = ((own.items() ^ _digests(parts, "WEIGHTS").items()) for parts in self.ranks)
        return next((name for each in odd for _, name in sorted(each)), "")

    def pieces(self, path: tree.Path, start: list[int], shape: torch.Size) -> list[tuple[Any, torch.Tensor]]:
        """What fills a block of a sharded tensor: each piece, with its index in that block."""
        found: dict[tuple[int, ...], tuple[Any, torch.Tensor]] = {}
        for stored in map(self.rank, self._shard_holders):
            place, sharding = stored.places.get(path, (None, ""))
            if place is None or not sharding or (origin := dtensors.Shard.read(sharding).start) is None:
                continue
            sides = zip(start, shape, origin, place.shape, strict=True)
            overlap = [range(max(a, b), min(a + a_size, b + b_size)) for a, a_size, b, b_size in sides]
            if all(overlap) and tuple(origin) not in found:
                found[tuple(origin)] = _index(overlap, start), stored.view(place)[_index(overlap, origin)]
        if sum(piece.numel() for _, piece in found.values()) != shape.numel():
            raise MismatchError(f"the kept shards of {tree.name_of(path)} do not make up the whole tensor")
        return list(found.values())


def _digests(parts: list[Part], kind: str) -> dict[str, str]:
    return {part["digest"]: part["name"] for part in parts if part["kind"] == kind}


def _index(spans: list[range], origin: list[int]) -> tuple[slice, ...]:
    return tuple(slice(span.start - first, span.stop - first) for span, first in zip(spans, origin, strict=True))
