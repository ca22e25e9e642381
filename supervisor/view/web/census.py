"""Sums up a report's ranks, in the one pass over them that the page and /metrics make."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from nccl_supervisor.proto.transport import MAX_WORKERS
from nccl_supervisor.proto.v1.report_pb2 import Incident, RankStatus, Report


@dataclass
class Waiters:
    """Ranks that wait at one line for the same ranks."""

    example: RankStatus
    ranks: list[int] = field(default_factory=list)


class Census:
    def __init__(self, report: Report) -> None:
        """A report lists its ranks in order, from 0."""
        self.states: list[int] = []  # By rank.
        self.nodes: list[tuple[str, int]] = []  # Each one's name and first rank.
        waiters: dict[object, Waiters] = {}
        for number, rank in enumerate(report.ranks):
            self.states.append(rank.state)
            # Two agents may share a name, and after a takeover those that have yet to return have none.
            if not self.nodes or rank.node != self.nodes[-1][0] or number - self.nodes[-1][1] == MAX_WORKERS:
                self.nodes.append((rank.node, number))
            if self.states[-1] == RankStatus.WAITING and rank.HasField("site"):
                key = (rank.site.file, rank.site.line, *rank.waits_for)
                waiters.setdefault(key, Waiters(rank)).ranks.append(number)
        self.counts = Counter(self.states)
        self.waiters = list(waiters.values())

        acted_on = [each for each in report.incidents[-4:] if each.action != Incident.NONE]
        self.blamed = {rank for each in acted_on if each.attempt == report.attempt for rank in each.ranks}
        awaited = {rank for each in self.waiters for rank in each.example.waits_for if rank < len(self.states)}
        # The ends of the chains of waits.
        self.awaited = {rank for rank in awaited if self.states[rank] != RankStatus.WAITING}
