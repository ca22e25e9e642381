"""`deadlock`: ranks are blocked on each other in a cycle."""

from __future__ import annotations

import math

from nccl_supervisor.proto.v1.observation_pb2 import Look
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.reasons import Deadlock
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.time_left import Condition, TimeLeft, exactly
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait, Waits, is_split

# The looks of one round are up to a second apart. Ranks that have not moved for two were all blocked at once.
_STILL_S = 1.9


def doubtful(snapshot: Snapshot, waits: Waits) -> frozenset[int]:
    """The ranks of the cycle that may yet move by themselves. With any of those, only a timeout can tell."""
    return frozenset(rank for rank in waits.cycle if not _is_surely_blocked(snapshot.ranks[rank], waits.of[rank]))


def find(snapshot: Snapshot, waits: Waits) -> Finding | None:
    if not waits.cycle or doubtful(snapshot, waits):
        return None
    views = [snapshot.ranks[rank] for rank in waits.cycle]
    still_s = min((view.look.parked_s for view in views if view.look and not view.is_victim), default=_STILL_S)
    if still_s >= _STILL_S:
        return verdict(snapshot, waits)
    reason, left_s = _sides(waits), _STILL_S - still_s
    if _is_decided(snapshot, waits, reason):
        time_left = exactly(left_s)
    else:
        time_left = TimeLeft(left_s, left_s, math.inf, Condition.OTHERS_ARRIVE)
    return Countdown(waits.cycle, sorted(waits.cycle), reason, still_s, time_left)


def verdict(snapshot: Snapshot, waits: Waits) -> Verdict:
    reason = _sides(waits)
    _, largest = reason.sides[0]
    ranks = sorted(waits.cycle if reason.tie else waits.cycle.difference(largest))
    return Verdict(Incident.DEADLOCK, ranks, reason, proved=_is_decided(snapshot, waits, reason))


def _sides(waits: Waits) -> Deadlock:
    ranks_in: dict[Wait, list[int]] = {}
    for rank in sorted(waits.cycle):
        ranks_in.setdefault(waits.of[rank][0], []).append(rank)
    sides = sorted(ranks_in.items(), key=lambda side: (-len(side[1]), side[1]))
    return Deadlock(sides, tie=len(sides) == 1 or len(sides[0][1]) == len(sides[1][1]))


def _is_decided(snapshot: Snapshot, waits: Waits, reason: Deadlock) -> bool:
    """Ranks that are still on their way could turn the minority into the majority."""
    unheard = {view.rank for view in snapshot.alive if view.watched and not view.placed}
    needed = frozenset().union(*(wait.awaited | (wait.members & unheard) for wait, _ in reason.sides))
    absent, sizes = len(needed - waits.stuck), [len(ranks) for _, ranks in reason.sides]
    return not absent or (not reason.tie and sizes[0] - sizes[1] > absent)


def _is_surely_blocked(view: RankView, own: list[Wait]) -> bool:
    if view.is_victim:
        return True
    if view.look is None or view.look.blocked != Look.YES or not all(wait.exact and not wait.ras for wait in own):
        return False
    if view.limit_s is not None:
        return False  # The script may catch that timeout and go on.
    if is_split(view.call):
        return False  # The ranks that it seems to await may have no part in it.
    if any(backend == "nccl" for backend, _ in view.groups):
        return True  # Waiting on a GPU spins a core, so activity says nothing.
    # On Gloo a long isend, or a long backward pass, looks like a wait but is not quiet.
    return view.seen.HasField("activity") and not (view.seen.activity.cpu or view.seen.activity.network)
