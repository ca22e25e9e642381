"""Compares the checksums of replicas in each snapshot that every rank has sealed, until some differ."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from nccl_supervisor.proto.v1.keeping_pb2 import RankKeeping


@dataclass(frozen=True)
class Drift:
    """A snapshot in which replicas differ."""

    snapshot: int
    step: int
    sides: dict[int, list[list[int]]]  # For each set of replicas that differ: the ranks that agree, the most first.


class ReplicaComparison:
    """The last snapshot whose replicas were the same, and the first in which they were not."""

    def __init__(self) -> None:
        self.clean_snapshot = 0
        self.clean_step: int | None = None
        self.drift: Drift | None = None
        self._last_id = 0

    def add(self, snapshot_id: int, step: int, ranks: Sequence[RankKeeping]) -> None:
        if self.drift or snapshot_id <= self._last_id:
            return
        self._last_id = snapshot_id
        sets: defaultdict[int, defaultdict[int, list[int]]] = defaultdict(lambda: defaultdict(list))
        for number, rank in enumerate(ranks):
            for held in rank.held:
                for each in held.replica_sums if held.id == snapshot_id else ():
                    sets[each.replicas][each.sum].append(number)
        sides = {key: sorted(sums.values(), key=lambda some: (-len(some), some)) for key, sums in sets.items()}
        if differing := {key: found for key, found in sides.items() if len(found) > 1}:
            self.drift = Drift(snapshot_id, step, differing)
        elif sides and all(len(found[0]) > 1 for found in sides.values()):
            self.clean_snapshot, self.clean_step = snapshot_id, step
