"""The part of a job's summary that takes every rank: the counts, who waits for whom, and the suspects."""

from __future__ import annotations

import enum
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from nccl_supervisor.proto.transport import MAX_WORKERS
from nccl_supervisor.proto.v1.report_pb2 import Incident, RankStatus, Report

_BROKEN = (RankStatus.CRASHED, RankStatus.STOPPED, RankStatus.UNREACHABLE)
_UNHEARD = (*_BROKEN, RankStatus.SILENT, RankStatus.EXITED, RankStatus.KILLED)


class Suspicion(enum.IntEnum):
    """Why a rank deserves attention, the strongest reason first."""

    BLAMED = 0  # By the incident that ends this attempt.
    AWAITED = 1  # At the end of a chain of waits.
    BROKEN = 2  # Crashed, stopped or unreachable.
    NAMED = 3  # By an incident of this attempt that was only reported, such as a straggler.
    NONE = 4


@dataclass(frozen=True)
class Waiters:
    """Ranks that wait at one line for the same ranks."""

    ranks: Sequence[int]
    awaited: Sequence[int]


@dataclass(frozen=True)
class RankSummary:
    """What the ranks of one report add up to."""

    states: Sequence[int]  # By rank.
    counts: Counter[int]  # By state.
    nodes: Sequence[tuple[str, int]]  # Each one's name and first rank.
    waiters: Sequence[Waiters]  # Those nearest to the cause first. Ranks whose line is unknown are left out.
    suspects: Mapping[int, Suspicion]  # Of the ranks that are under any suspicion.
    moving: bool  # Some rank has been through a collective lately.
    status_unknown: Sequence[int]  # The ranks that have ended, nobody knows how.
    partly_unwatched: int  # How many have a group that we cannot read.

    @property
    def broken(self) -> bool:
        return any(self.counts[state] for state in _BROKEN)

    def all_are(self, state: int) -> bool:
        return self.counts[state] == len(self.states) > 0


def summarize_ranks(report: Report) -> RankSummary:
    """A report lists its ranks in order, from 0."""
    ranks = report.ranks
    states: list[int] = [each.state for each in ranks]
    alike = defaultdict(list)
    for each in ranks:
        if each.state == RankStatus.WAITING and each.HasField("site"):
            alike[each.site.file, each.site.line, tuple(each.waits_for)].append(each.rank)
    waiters = [Waiters(some, [rank for rank in key[2] if rank < len(states)]) for key, some in alike.items()]
    awaited = {rank for each in ranks for rank in each.waits_for if rank < len(states)}
    ends = {rank for rank in awaited if states[rank] != RankStatus.WAITING and not ranks[rank].waits_for}
    return RankSummary(
        states=states,
        counts=Counter(states),
        nodes=_nodes(ranks),
        waiters=sorted(waiters, key=lambda each: (ends.isdisjoint(each.awaited), each.ranks)),
        suspects=_suspects(report, states, ends, anyone_waits=bool(awaited)),
        moving=any(map(current_rate, ranks)),
        status_unknown=[each.rank for each in ranks if each.status_unknown],
        partly_unwatched=len({rank for each in report.unwatched_groups for rank in each.ranks}),
    )


def current_rate(rank: RankStatus) -> float | None:
    """Collectives a second. None for a rank that sends no heartbeats: the report has its last rate, however old."""
    return None if rank.state in _UNHEARD else rank.collectives_per_s


def counts_text(counts: Counter[int]) -> str:
    """Such as "1 running, 15 waiting", the rarest state first."""
    names: dict[int, str] = {value: name.lower() for name, value in RankStatus.State.items()}
    return ", ".join(f"{count} {names.get(state, 'unknown')}" for state, count in reversed(counts.most_common()))


def _nodes(ranks: Sequence[RankStatus]) -> list[tuple[str, int]]:
    nodes: list[tuple[str, int]] = []
    for number, each in enumerate(ranks):
        # Two agents may share a name, and after a takeover those that have yet to return have none.
        if not nodes or each.node != nodes[-1][0] or number - nodes[-1][1] == MAX_WORKERS:
            nodes.append((each.node, number))
    return nodes


def _suspects(report: Report, states: list[int], ends: set[int], *, anyone_waits: bool) -> dict[int, Suspicion]:
    current = [each for each in report.incidents if each.attempt == report.attempt and not _only_out_of_reach(each)]
    # A straggler of hours ago must not draw attention from the rank that the others wait for now.
    found = {} if anyone_waits else {rank: Suspicion.NAMED for each in current for rank in each.ranks}
    found |= {rank: Suspicion.BROKEN for rank, state in enumerate(states) if state in _BROKEN}
    found |= dict.fromkeys(ends, Suspicion.AWAITED)
    return found | {rank: Suspicion.BLAMED for each in current if each.action for rank in each.ranks}


def _only_out_of_reach(incident: Incident) -> bool:
    """Its ranks did nothing wrong. Once they are back in the same attempt, the incident is only noted."""
    return incident.kind == Incident.NODE and incident.result in (Incident.OUT_OF_REACH, Incident.NOTED)
