"""All the kept state that is on this node, and the limit on its size."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator

from nccl_supervisor.agent.core.buffer_pair import BufferPair
from nccl_supervisor.agent.keeping.files import Extent, MemoryFile
from nccl_supervisor.ncclext.shared.keep_messages import Part, Sealed, checked_part, offsets
from nccl_supervisor.proto.text import size_text
from nccl_supervisor.proto.transport import MAX_WORKERS
from nccl_supervisor.proto.v1 import keeping_pb2 as pb

_MAX_COPIES = 3 * MAX_WORKERS


class NoRoomError(Exception):
    """The state does not fit."""


class Room:
    """One rank's two files, the size of each, and what they hold."""

    def __init__(self) -> None:
        self.pair = BufferPair()
        self.files: list[MemoryFile] = []
        self.size = 0

    def grow(self, size: int) -> None:
        self.files = self.files or [MemoryFile(size), MemoryFile(size)]
        for file in self.files:
            os.ftruncate(file.fd, size)
        self.size = size

    def shrink_to(self, snapshot_id: int) -> None:
        """Gives back the memory of all but that snapshot. No worker may have the buffers."""
        found = self.pair.find(snapshot_id)
        self.pair.keep_only(snapshot_id)
        self.files = [
            file if found and number == found[0] else MemoryFile(self.size) for number, file in enumerate(self.files)
        ]

    def free(self) -> None:
        self.pair.keep_only(0)
        self.files, self.size = [], 0

    def extents(self, snapshot_id: int) -> dict[str, Extent]:
        """By digest, in the order of the parts."""
        if not (found := self.pair.find(snapshot_id)):
            return {}
        parts = found[1].get("parts", [])
        return dict(zip((part["digest"] for part in parts), in_a_row(self.files[found[0]], parts), strict=True))


class KeptMemory:
    """A room for each rank, copies of a neighbour's private parts, and parts that were fetched for a resized job.

    The room of a rank that has gone to another node stays until that node has its state.
    """

    def __init__(self, flag: int | None) -> None:
        self.reclaimable: Callable[[], int] = lambda: 0  # What would be given up for kept state: the standbys' memory.
        self.loose: dict[str, Extent] = {}  # By digest.
        self._flag = flag
        self._rooms: defaultdict[int, Room] = defaultdict(Room)
        self._copies: dict[tuple[int, int], tuple[pb.Holding, Extent]] = {}  # By snapshot and rank.
        self._ranks: Collection[int] = ()
        self._limit = 0, ""  # With where it comes from.

    def room(self, rank: int) -> Room:
        return self._rooms[rank]

    def serve(self, ranks: Collection[int]) -> None:
        self._ranks = set(ranks)

    def holdings(self) -> Iterator[pb.Holding]:
        for rank, room in self._rooms.items():
            yield from (pb.Holding(rank=rank, snapshot=snapshot_of(sealed)) for sealed in room.pair.held)
        yield from (holding for holding, _ in self._copies.values())

    def find(self, digest: str) -> Extent | None:
        # The newest first: the next snapshot goes into the other buffer.
        held = ((sealed["id"], room) for room in self._rooms.values() for sealed in room.pair.held)
        in_rooms = (room.extents(each).get(digest) for each, room in sorted(held, key=lambda pair: -pair[0]))
        copies = (copy for holding, copy in self._copies.values() if holding.snapshot.parts[-1].digest == digest)
        return next(filter(None, in_rooms), None) or next(copies, None) or self.loose.get(digest)

    def hold_copy(self, holding: pb.Holding, private: Extent) -> None:
        holding.only_private = True
        self._copies[holding.snapshot.id, holding.rank] = holding, private
        if len(self._copies) > _MAX_COPIES:
            del self._copies[min(self._copies)]

    def drop_copies(self, below: int, but: int = 0) -> None:
        self._copies = {key: copy for key, copy in self._copies.items() if key[0] >= below or key[0] == but}

    def shrink_former_rooms(self, snapshot_id: int) -> None:
        for rank in self._rooms.keys() - self._ranks:
            self._rooms[rank].shrink_to(snapshot_id)

    def drop_what_has_moved(self) -> None:
        self.loose = {}
        for rank in self._rooms.keys() - self._ranks:
            self._rooms[rank].free()

    def drop_all(self) -> None:
        self._ranks, self._copies = (), {}
        self.drop_what_has_moved()

    def make_room(self, rank: int, size: int, free: int) -> Room:
        """`free` is as that process sees it which will touch the pages first, since its cgroup is charged for them."""
        room = self._rooms[rank]
        if size > room.size:
            if not any(each.size for each in self._rooms.values()):  # Later, `free` would be less our own share.
                self._limit = self._find_limit(free + self.reclaimable())
            others = [self._rooms[other].size for other in self._ranks if other != rank]
            if 2 * (size + sum(others)) > self._limit[0]:
                needed = 2 * (size + sum(other or size for other in others))
                raise NoRoomError(f"two copies of its node's state need {size_text(needed)}, and {self._limit[1]}")
            room.grow(size)
        return room

    def _find_limit(self, free: int) -> tuple[int, str]:
        if self._flag is None:
            return free // 2, f"half of the free memory is {size_text(free // 2)}. --keep-memory sets another limit"
        if self._flag > free:
            return free, f"only {size_text(free)} is free"
        return self._flag, f"--keep-memory is {size_text(self._flag)}"


def in_a_row(file: MemoryFile, parts: list[Part]) -> list[Extent]:
    starts = offsets(part["size"] for part in parts)
    return [Extent(file, start, part["size"]) for part, start in zip(parts, starts, strict=False)]


def snapshot_of(sealed: Sealed) -> pb.Snapshot:
    parts = (pb.Part(**part) for part in sealed.get("parts", ()))  # type: ignore[arg-type]
    more = {"world_size": sealed.get("world_size", 0), "checksum": sealed["checksum"]}
    sums = (pb.ReplicaSum(**each) for each in sealed.get("replica_sums", ()))
    return pb.Snapshot(id=sealed["id"], step=sealed["step"], parts=parts, replica_sums=sums, **more)


def sealed_of(snapshot: pb.Snapshot) -> Sealed:
    parts, size = list(map(part_of, snapshot.parts)), offsets(part.size for part in snapshot.parts)[-1]
    sealed = Sealed(id=snapshot.id, step=snapshot.step, size=size, checksum=snapshot.checksum)
    return {**sealed, "world_size": snapshot.world_size, "parts": parts}


def part_of(part: pb.Part) -> Part:
    return checked_part(
        {"kind": pb.Part.Kind.Name(part.kind), "name": part.name, "size": part.size, "digest": part.digest}
    )
