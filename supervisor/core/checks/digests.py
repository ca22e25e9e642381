"""Compares the ranks' digests, and finds the first collective on which members of a group differ.

Ranks that read their recorders at the same moment send the same digest, so the work grows with the distinct digests.
"""

from __future__ import annotations

import struct
from collections import defaultdict, deque
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from nccl_supervisor.proto.transport import MAX_UNSENT_READS
from nccl_supervisor.proto.v1.checks_pb2 import Digest
from nccl_supervisor.proto.v1.observation_pb2 import Group
from nccl_supervisor.supervisor.core.diagnosis.snapshot import members

# After an outage all reads of one rank come before any of the next, and one rank may read twice as often as another.
_RUNS_KEPT_PER_RANK = MAX_UNSENT_READS + 3
_MOST_RUNS_COMPARED = 64
_MOST_GROUPS = 1 << 16


@dataclass(eq=False)
class _Run:
    """One distinct digest, and the ranks that have sent it."""

    first: int
    values: bytes
    marks: Sequence[tuple[int, int]]  # Those of the first of them.
    ranks: set[int] = field(default_factory=set)

    @property
    def end(self) -> int:
        return self.first + len(self.values) // 2

    def between(self, first: int, end: int) -> bytes:
        return self.values[2 * (first - self.first) : 2 * (end - self.first)]

    def at(self, seq: int) -> bytes | None:
        value = self.between(seq, seq + 1) if self.first <= seq < self.end else b"\0\0"
        return value if any(value) else None


@dataclass
class _History:
    """The last digests of one kind from the members of one group."""

    runs: dict[tuple[int, bytes], _Run] = field(default_factory=dict)
    by_rank: defaultdict[int, deque[_Run]] = field(default_factory=lambda: defaultdict(deque))

    def add(self, rank: int, digest: Digest) -> int | None:
        """Returns the first number at which it differs from another."""
        key, differing = (digest.first_seq, digest.values), None
        if (run := self.runs.get(key)) is None:
            run = _Run(*key, [(mark.seq, mark.snapshot) for mark in digest.marks])
            others = [other for other in self.runs.values() if other.first < run.end and run.first < other.end]
            found = (_first_difference(run, other) for other in others[-_MOST_RUNS_COMPARED:])
            self.runs[key], differing = run, min(filter(None, found), default=None)
        if rank not in run.ranks:
            run.ranks.add(rank)
            self.by_rank[rank].append(run)
        return differing

    def forget_old(self, rank: int) -> None:
        while len(own := self.by_rank[rank]) > _RUNS_KEPT_PER_RANK:
            (oldest := own.popleft()).ranks.discard(rank)
            if not oldest.ranks:
                del self.runs[oldest.first, oldest.values]


@dataclass
class Clash:
    """A collective on which members differ."""

    group: Group
    members: frozenset[int]
    seq: int
    found_at: float
    _history: _History

    @property
    def sides(self) -> list[list[int]]:
        """Of the ranks that have told of it so far, the largest first."""
        by_value: defaultdict[bytes, set[int]] = defaultdict(set)
        for run in self._history.runs.values():
            if value := run.at(self.seq):
                by_value[value] |= run.ranks
        return sorted(map(sorted, by_value.values()), key=lambda ranks: (-len(ranks), ranks))

    @property
    def clean_snapshot(self) -> int:
        """The id of the newest snapshot that is known to be from before it, or 0."""
        runs = (run for run in self._history.runs.values() if run.at(self.seq))
        return min(max((each for seq, each in run.marks if seq <= self.seq), default=0) for run in runs)


class DigestComparison:
    """Each group's last digests, and the first clash."""

    def __init__(self, world_size: int) -> None:
        self.clash: Clash | None = None
        self._world_size = world_size
        self._histories: dict[Hashable, _History] = {}

    def add(self, rank: int, digest: Digest, now: float) -> None:
        group = digest.group
        among = members(group.members, self._world_size)
        key = group.backend, group.name, group.creation, digest.numbering, among, digest.of_arguments
        if rank not in among or len(digest.values) % 2:
            return
        if (history := self._histories.get(key)) is None:
            if len(self._histories) >= _MOST_GROUPS:  # A script may make new groups for ever.
                del self._histories[next(iter(self._histories))]
            history = self._histories[key] = _History()
        seq, clash = history.add(rank, digest), self.clash
        if seq and (clash is None or (clash.group == group and seq < clash.seq)):
            own = Group.FromString(group.SerializeToString())  # The digest's would keep the node's whole message.
            self.clash = Clash(own, among, seq, clash.found_at if clash else now, history)
        if self.clash is None:
            history.forget_old(rank)


def _first_difference(one: _Run, other: _Run) -> int | None:
    first, end = max(one.first, other.first), min(one.end, other.end)
    sides = one.between(first, end), other.between(first, end)
    if sides[0] == sides[1]:
        return None
    pairs = zip(*(struct.unpack(f"<{end - first}H", side) for side in sides), strict=True)
    return next((seq for seq, (ours, theirs) in enumerate(pairs, first) if ours and theirs and ours != theirs), None)
