"""`hang`: others wait for a rank that does not come. The culprit is at the end of the chain of waits."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Iterator

from nccl_supervisor.proto.text import ranks_text, seconds_text
from nccl_supervisor.proto.v1.observation_pb2 import Call, Collective, Look
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis import limits as timing
from nccl_supervisor.supervisor.core.diagnosis import phrases
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait, Waits
from nccl_supervisor.supervisor.core.rules import deadlock

_DOING = {
    Look.LOADING_DATA: "waiting for data",
    Look.SAVING: "saving",
    Look.NETWORK_CALL: "in a network call",
    Look.DEBUGGING: "in a debugger",
}
_DATA_HINT = "A DataLoader worker is stuck. Check the dataset's storage, and give the DataLoader a timeout."
_GPU_HINT = "Earlier work on its GPU never ended. Look for an endless kernel, or check the device."
_BUSY_HINT = "If this work is meant to take so long, raise --busy-timeout and the group's timeout."
_IDLE_HINT = "If this wait is meant to take so long, raise --hang-timeout or use nccl_supervisor.expect_pause()."
_STOPPED_HINT = "Something sent it SIGSTOP or SIGTSTP, so it cannot say where it is."
_TIMED_OUT_HINT = "PyTorch's own timeout fired first. If the rank is only slow, give the group a longer one."


@dataclasses.dataclass(frozen=True)
class _Clock:
    """One wait's countdown on the ranks at its end."""

    wait: Wait
    waited_s: float
    left_s: dict[int, float]


def find(snapshot: Snapshot, waits: Waits, limits: Limits) -> Iterator[Finding]:
    clocks = list(_clocks(snapshot, waits, limits))
    overdue = sorted({rank for clock in clocks for rank, left_s in clock.left_s.items() if left_s <= 0})
    if overdue:
        yield _verdict(snapshot, waits, clocks, overdue)
    for clock in clocks:
        soonest = min(clock.left_s.values())
        ranks = sorted(clock.left_s)
        first = snapshot.ranks[min(ranks, key=clock.left_s.__getitem__)]
        waiters = f"{ranks_text(clock.wait.waiters)} {phrases.verb(clock.wait.waiters, 'has', 'have')} waited"
        text = f"{waiters} {seconds_text(clock.waited_s)} for {ranks_text(ranks)} in {phrases.what(clock.wait)}"
        text += f"; {state_lines(snapshot, [first.rank])[0]}"
        # A slow checkpoint comes round every few minutes and is worth one mention. An idle rank is news each time.
        key = (
            phrases.what(clock.wait) if timing.idle_for_s(first) else phrases.at(snapshot.ranks[clock.wait.waiters[0]])
        )
        yield Countdown((key, first.rank), text, clock.waited_s, math.inf if first.timed_s < 1.5 else soonest)


def after_timeout(snapshot: Snapshot, waits: Waits, limits: Limits) -> Verdict | None:
    """A waiter's own timeout fired before ours. That is still a hang of the rank it waited for."""
    if not any(view.timed_out for view in snapshot.ranks.values()):
        return None
    clocks = list(_clocks(snapshot, waits, limits))
    exact = [clock for clock in clocks if clock.wait.exact] or clocks
    ranks = sorted({rank for clock in exact for rank in clock.left_s})
    return _verdict(snapshot, waits, exact, ranks) if ranks else None


def state_lines(snapshot: Snapshot, ranks: Iterable[int]) -> list[str]:
    """Such as "rank 1 is idle at data.py:41 in fetch: self.ready.wait()"."""
    return [
        f"{ranks_text(some)} {phrases.verb(some, 'is', 'are')} {_state(snapshot, snapshot.ranks[some[0]])}{site}"
        for some, site in phrases.by_site(snapshot, ranks)[: phrases.MAX_SIDES]
    ]


def _state(snapshot: Snapshot, view: RankView) -> str:
    if view.seen.stopped:
        return "stopped"
    if view.seen.traced or view.seen.paused:
        return "in a debugger" if view.seen.traced else "inside expect_pause"
    if view.look and view.look.doing in _DOING:
        return _DOING[view.look.doing]
    if timing.has_gpu_work(view):
        return "waiting for its GPU"
    # After a peer's timeout every rank dumps its recorder, which is no work of the script's.
    measured = view.seen.HasField("activity") and not snapshot.failed
    mood = "idle" if timing.idle_for_s(view) else "working" if measured else "alive"
    if view.script_ended:
        return f"{mood} in interpreter shutdown"
    return f"{mood} with the GIL held" if view.seen.silent else mood


def _clocks(snapshot: Snapshot, waits: Waits, limits: Limits) -> Iterator[_Clock]:
    doubtful = deadlock.doubtful(snapshot, waits)
    for wait in waits.all:
        awaited = (snapshot.ranks[rank] for rank in wait.awaited if rank not in waits.of or rank in doubtful)
        ends = [view for view in awaited if not (view.exited or view.error or view.lost)]
        if not ends or (wait.unsure and not wait.exact):
            continue
        looks = [(view.look, view.timed_s) for rank in wait.waiters if (view := snapshot.ranks[rank]).look]
        waited_s = max(min(look.parked_s, timed_s) for look, timed_s in looks if look)
        if wait.ras_s is not None:  # With no counter to move, a rank that trains may always be seen at one line.
            waited_s = min(waited_s, wait.ras_s)
        # A rank that sleeps beside an async collective may not mind how long it takes.
        in_call = wait.call is not None and wait.ras_s is None
        blocked = in_call or any(_is_blocked(snapshot.ranks[rank]) for rank in wait.waiters)
        left_s = {
            view.rank: timing.time_left_s(
                min(waited_s, view.timed_s),
                timing.idle_for_s(view) if blocked else 0.0,
                idle_limit_s=limits.idle_s(wait.timeout_s, view.site),
                busy_limit_s=limits.busy_s(wait.timeout_s),
            )
            for view in ends
        }
        # A vague wait may be for any of them, so none is overdue until all are.
        yield _Clock(wait, waited_s, left_s if wait.exact else dict.fromkeys(left_s, max(left_s.values())))


def _verdict(snapshot: Snapshot, waits: Waits, clocks: list[_Clock], ranks: list[int]) -> Verdict:
    if waits.cycle.issuperset(ranks) and all(_waits_on_peers(snapshot.ranks[rank]) for rank in waits.cycle):
        return dataclasses.replace(deadlock.verdict(snapshot, waits), proved=True)
    direct = [clock for clock in clocks if not clock.left_s.keys().isdisjoint(ranks)]
    clock = max(direct, key=lambda each: (each.wait.exact, -each.wait.seq, each.waited_s))
    wait, first = clock.wait, snapshot.ranks[min(clock.left_s.keys() & ranks)]
    if wait.collective and any(entry.state == Collective.QUEUED for entry in first.unfinished):
        summary = f"the GPU of {phrases.who(snapshot, ranks)} never started {phrases.what(wait)}"
    else:
        summary = f"{phrases.who(snapshot, ranks)} {phrases.missed(wait)}"
    details = phrases.waiter_lines(snapshot, wait)
    others = [each for each in waits.all if each is not wait and each.awaited and not set(each.waiters) & set(ranks)]
    details += [line for each in others[:3] for line in phrases.waiter_lines(snapshot, each, name_it=True)[:1]]
    details += state_lines(snapshot, ranks)
    details += phrases.handling_lines(snapshot, ranks)
    return Verdict(
        Incident.HANG, ranks, summary, details, _hint(snapshot, first), hardware_like=timing.has_gpu_work(first)
    )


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


def _hint(snapshot: Snapshot, view: RankView) -> str:
    if view.seen.stopped:
        return _STOPPED_HINT
    if view.look and view.look.doing == Look.LOADING_DATA:
        return _DATA_HINT
    if timing.has_gpu_work(view):
        return _GPU_HINT
    if snapshot.failed:
        return _TIMED_OUT_HINT
    return _IDLE_HINT if timing.idle_for_s(view) else _BUSY_HINT
