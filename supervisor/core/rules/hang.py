"""`hang`: others wait for a rank that does not come. The culprit is at the end of the chain of waits.

An idle rank gets the short timeout, unless there is a reason to think that its wait will end: another awaited rank
works, it polls for something, its output is not being read, or the script has given the wait a limit of its own.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from nccl_supervisor.proto.v1.observation_pb2 import Call, Look
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.limits import ENDLESS_LIMIT_S, OWN_LIMIT_FIRES_S, Limits
from nccl_supervisor.supervisor.core.diagnosis.reasons import Awaited, Hang, HeldUpFromOutside
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot, line_key
from nccl_supervisor.supervisor.core.diagnosis.time_left import Condition, TimeLeft, first_of, idle_or_busy, last_of
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait, Waits
from nccl_supervisor.supervisor.core.rules import deadlock

# A rank that works in a loop with a sleep in it may look idle for a moment.
_SURELY_IDLE_S = 3.0


@dataclasses.dataclass(frozen=True)
class _TimedWait:
    """One wait, its age, and the time that each rank at its end has left."""

    wait: Wait
    waited_s: float
    left: dict[int, TimeLeft]
    counted_s: float


def find(snapshot: Snapshot, waits: Waits, limits: Limits) -> Iterator[Finding]:
    timed = list(_timed_waits(snapshot, waits, limits))
    if overdue := sorted({rank for each in timed for rank, left in each.left.items() if left.seconds <= 0}):
        yield _verdict(snapshot, waits, timed, overdue)
    working = working_rank(snapshot, waits, limits)
    for each in timed:
        yield _countdown(snapshot, each, working, limits)


def working_rank(snapshot: Snapshot, waits: Waits, limits: Limits) -> int | None:
    """An awaited rank that works or is paused. Any idle one may be waiting for what it makes."""
    for wait in waits.all:
        for view in (snapshot.ranks[rank] for rank in sorted(wait.awaited)):
            # One that waits for its GPU spins a core.
            waits_too = view.rank in waits.of and view.look is not None and view.look.blocked != Look.NO
            if view.exited or view.lost or waits_too:
                continue
            if view.idle_s == 0 or not view.timed_s or _is_within_own_limit(view, wait, limits):
                return view.rank
    return None


def after_timeout(snapshot: Snapshot, waits: Waits, limits: Limits) -> Verdict | None:
    """A waiter's own timeout fired before ours. That is still a hang of the rank it waited for."""
    if not any(view.timed_out for view in snapshot.ranks.values()):
        return None
    timed = list(_timed_waits(snapshot, waits, limits))
    exact = [each for each in timed if each.wait.exact] or timed
    ranks = sorted({rank for each in exact for rank in each.left})
    return _verdict(snapshot, waits, exact, ranks) if ranks else None


def _timed_waits(snapshot: Snapshot, waits: Waits, limits: Limits) -> Iterator[_TimedWait]:
    doubtful = deadlock.doubtful(snapshot, waits)
    quiet_s = snapshot.since_awaited_work_s if working_rank(snapshot, waits, limits) is None else 0.0
    for wait in waits.all:
        awaited = (snapshot.ranks[rank] for rank in sorted(wait.awaited) if rank not in waits.of or rank in doubtful)
        ends = [view for view in awaited if not (view.exited or view.error or view.lost)]
        if not ends or (wait.unsure and not wait.exact):
            continue
        waited_s, counted_s = snapshot.longest_wait(wait.waiters)
        if wait.ras:  # With no counter to move, a rank that trains may always be seen at one line.
            waited_s, counted_s = min(waited_s, wait.ras.steady_s), min(counted_s, wait.ras.steady_s)
        # A rank that sleeps beside an async collective may not mind how long it takes.
        in_call = wait.call is not None and not wait.ras
        blocked = in_call or any(_is_blocked(snapshot.ranks[rank]) for rank in wait.waiters)
        own_s = _own_limit_s(snapshot, wait, limits)
        left = {
            view.rank: _time_left(view, wait, counted_s, quiet_s if blocked else 0.0, own_s, limits) for view in ends
        }
        # An inexact wait may be for any of them, so none is overdue until all are.
        yield _TimedWait(wait, waited_s, left if wait.exact else dict.fromkeys(left, last_of(left.values())), counted_s)


def _own_limit_s(snapshot: Snapshot, wait: Wait, limits: Limits) -> float:
    """How long the waiters have said that they will wait, or 0."""
    given = {limit_s for rank in wait.waiters if (limit_s := snapshot.ranks[rank].limit_s) is not None}
    return max((each + OWN_LIMIT_FIRES_S if each else limits.busy_s(wait.timeout_s) for each in given), default=0.0)


def _is_within_own_limit(view: RankView, wait: Wait, limits: Limits) -> bool:
    """A short limit is no reason for patience. One that outlasts the group's timeout can run out only in the store."""
    if view.look is None or view.limit_s is None:
        return False
    longest_s = math.inf if view.call and view.call.kind == Call.STORE else limits.busy_s(wait.timeout_s)
    counts = not view.limit_s or limits.report_s <= view.limit_s + OWN_LIMIT_FIRES_S < longest_s
    return counts and view.look.parked_s < (view.limit_s or math.inf)


def _waits_for_the_outside(view: RankView, limits: Limits) -> bool:
    if (look := view.look) is None:
        return False
    has_long_limit = max(limits.report_s, look.parked_s) < look.limit_s < ENDLESS_LIMIT_S
    return look.polls or bool(look.blocked_output) or has_long_limit


def _time_left(view: RankView, wait: Wait, counted_s: float, quiet_s: float, own_s: float, limits: Limits) -> TimeLeft:
    """`quiet_s` is the most that the rank's idle time may count for, and `own_s` the waiters' own limit."""
    counted_s, idle_s = view.counted_s(counted_s), view.idle_s
    if not quiet_s or _waits_for_the_outside(view, limits) or _is_within_own_limit(view, wait, limits):
        idle_s = 0.0
    idle_s = idle_s and min(idle_s, quiet_s)
    idle_limit_s = max(limits.idle_s(wait.timeout_s, view.site), own_s)
    busy_limit_s = max(limits.busy_s(wait.timeout_s), own_s)
    left = idle_or_busy(counted_s, idle_s, view.rank, idle_limit_s=idle_limit_s, busy_limit_s=busy_limit_s)
    if idle_s and limits.depends_on_line and view.site is None and not view.seen.stopped:
        return left._replace(latest_s=busy_limit_s - counted_s, condition=Condition.AT_NEW_LINE, rank=view.rank)
    return left


def _countdown(snapshot: Snapshot, timed: _TimedWait, working: int | None, limits: Limits) -> Countdown:
    wait, first = timed.wait, min(timed.left, key=lambda rank: timed.left[rank].earliest_s)
    # A slow checkpoint comes round every few minutes and is worth one mention. An idle rank is news each time.
    key = wait.key if snapshot.ranks[first].idle_s else line_key(snapshot.ranks[wait.waiters[0]].site)
    time_left = first_of(timed.left.values())
    noted = _note(snapshot, timed, limits) if working is None else None
    return Countdown(
        (key, first), list(timed.left), Awaited(wait, first, working), timed.waited_s, time_left, noted=noted
    )


def _note(snapshot: Snapshot, timed: _TimedWait, limits: Limits) -> Verdict | None:
    """Ranks that wait for something outside the job are reported when an idle one would be stopped."""
    counted_s = min(timed.counted_s, snapshot.since_awaited_work_s)
    ranks = [
        view.rank
        for view in (snapshot.ranks[rank] for rank in timed.left)
        if _waits_for_the_outside(view, limits)
        and view.counted_s(counted_s) >= limits.report_s
        and (view.idle_s or 0.0) >= min(limits.report_s, _SURELY_IDLE_S)
    ]
    if not ranks or (not timed.wait.exact and len(ranks) < len(timed.left)):
        return None
    return Verdict(Incident.HANG, ranks, HeldUpFromOutside(timed.wait, ranks[0], timed.left[ranks[0]].seconds))


def _verdict(snapshot: Snapshot, waits: Waits, timed: list[_TimedWait], ranks: list[int]) -> Verdict:
    if waits.cycle.issuperset(ranks) and all(_waits_on_peers(snapshot.ranks[rank]) for rank in waits.cycle):
        return dataclasses.replace(deadlock.verdict(snapshot, waits), proved=True)
    blamed = set(ranks)
    direct = [each for each in timed if not blamed.isdisjoint(each.left)]
    main = max(direct, key=lambda each: (each.wait.exact, -each.wait.seq, each.waited_s))
    first = snapshot.ranks[min(blamed.intersection(main.left))]
    others = [wait for wait in waits.all if wait is not main.wait and wait.awaited and blamed.isdisjoint(wait.waiters)]
    return Verdict(Incident.HANG, ranks, Hang(main.wait, first.rank, others), hardware_like=first.has_gpu_work)


def _is_blocked(view: RankView) -> bool:
    """Any line may sync with the GPU. But a rank that does spins a core."""
    if view.look is None or view.look.blocked == Look.NO:
        return False
    on_gpu = view.is_blind_on_gpu or any(backend == "nccl" for backend, _ in view.groups)
    asleep = on_gpu and view.call is None and view.seen.HasField("activity") and not view.seen.activity.cpu
    return view.look.blocked == Look.YES or not asleep


def _waits_on_peers(view: RankView) -> bool:
    in_store = view.call is not None and view.call.kind == Call.STORE
    return view.look is not None and view.look.blocked != Look.NO and not in_store
