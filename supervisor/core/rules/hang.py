"""`hang`: others wait for a rank that does not come. The culprit is at the end of the chain of waits."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from nccl_supervisor.proto.v1.observation_pb2 import Call, Look
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.reasons import Awaited, Hang
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot, line_key
from nccl_supervisor.supervisor.core.diagnosis.time_left import Condition, TimeLeft, first_of, idle_or_busy, last_of
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait, Waits
from nccl_supervisor.supervisor.core.rules import deadlock


@dataclasses.dataclass(frozen=True)
class _TimedWait:
    """One wait, its age, and the time that each rank at its end has left."""

    wait: Wait
    waited_s: float
    left: dict[int, TimeLeft]


def find(snapshot: Snapshot, waits: Waits, limits: Limits) -> Iterator[Finding]:
    timed = list(_timed_waits(snapshot, waits, limits))
    if overdue := sorted({rank for each in timed for rank, left in each.left.items() if left.seconds <= 0}):
        yield _verdict(snapshot, waits, timed, overdue)
    for each in timed:
        yield _countdown(snapshot, each)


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
        left = {view.rank: _time_left(view, wait, counted_s, limits, blocked=blocked) for view in ends}
        # An inexact wait may be for any of them, so none is overdue until all are.
        yield _TimedWait(wait, waited_s, left if wait.exact else dict.fromkeys(left, last_of(left.values())))


def _time_left(view: RankView, wait: Wait, counted_s: float, limits: Limits, *, blocked: bool) -> TimeLeft:
    counted_s, idle_s = view.counted_s(counted_s), view.idle_s if blocked else 0.0
    idle_limit_s, busy_limit_s = limits.idle_s(wait.timeout_s, view.site), limits.busy_s(wait.timeout_s)
    left = idle_or_busy(counted_s, idle_s, view.rank, idle_limit_s=idle_limit_s, busy_limit_s=busy_limit_s)
    if idle_s and limits.depends_on_line and view.site is None and not view.seen.stopped:
        return left._replace(latest_s=busy_limit_s - counted_s, condition=Condition.AT_NEW_LINE, rank=view.rank)
    return left


def _countdown(snapshot: Snapshot, timed: _TimedWait) -> Countdown:
    wait, first = timed.wait, min(timed.left, key=lambda rank: timed.left[rank].earliest_s)
    # A slow checkpoint comes round every few minutes and is worth one mention. An idle rank is news each time.
    key = wait.key if snapshot.ranks[first].idle_s else line_key(snapshot.ranks[wait.waiters[0]].site)
    time_left = first_of(timed.left.values())
    return Countdown((key, first), list(timed.left), Awaited(wait, first), timed.waited_s, time_left)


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
