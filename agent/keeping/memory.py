"""The node's buffers for kept state, and the limit on their size.

They are anonymous files. Those in /dev/shm would be limited to 64 MB in Docker, and would outlive a crash of ours.
"""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Collection

from nccl_supervisor.agent.core.buffer_pair import BufferPair
from nccl_supervisor.ncclext.shared import memfd
from nccl_supervisor.proto.text import size_text


class NoRoomError(Exception):
    """The state does not fit."""


class Room:
    """One rank's two files, the size of each, and what they hold."""

    def __init__(self) -> None:
        self.pair = BufferPair()
        self.files: list[int] = []
        self.size = 0

    def grow(self, size: int) -> None:
        while len(self.files) < 2:
            self.files.append(memfd.create())
        for file in self.files:
            os.ftruncate(file, size)
        self.size = size

    def free(self) -> None:
        self.pair.keep_only(0)
        while self.files:
            os.close(self.files.pop())
        self.size = 0


class KeptMemory:
    """A room for each rank of the attempt, and how large they may be together."""

    def __init__(self, flag: int | None) -> None:
        self.reclaimable: Callable[[], int] = lambda: 0  # What would be given up for kept state: the standbys' memory.
        self._flag = flag
        self._rooms: defaultdict[int, Room] = defaultdict(Room)
        self._ranks: Collection[int] = ()
        self._limit = 0, ""  # With where it comes from.

    def room(self, rank: int) -> Room:
        return self._rooms[rank]

    def serve_only(self, ranks: Collection[int]) -> None:
        self._ranks = set(ranks)
        for rank in self._rooms.keys() - self._ranks:
            self._rooms[rank].free()

    def make_room(self, rank: int, size: int, free: int) -> Room:
        """`free` is as the worker sees it, since pages are charged to the cgroup that first touches them."""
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
