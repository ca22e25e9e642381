"""`network`: every member has started the same collective, and it fails or never ends."""

from __future__ import annotations

from collections.abc import Iterator

from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.reasons import CollectiveFailed, CollectiveStuck
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot, line_key
from nccl_supervisor.supervisor.core.diagnosis.time_left import idle_or_busy
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait, Waits
from nccl_supervisor.supervisor.core.rules import set_up


def find(snapshot: Snapshot, waits: Waits, limits: Limits) -> Iterator[Finding]:
    # A collective may run late because a member is held up elsewhere. Then that is the wait to time.
    if any(_is_held_up_elsewhere(wait, waits) for wait in waits.all if not wait.awaited):
        return
    for wait in waits.all:
        if wait.awaited or wait.unsure:
            continue
        views = [snapshot.ranks[rank] for rank in wait.waiters]
        ages = [(view, view.look.parked_s) for view in views if view.look]
        waited_s = min(age_s for _, age_s in ages)
        # If InfiniBand's retries run out, NCCL fails, and we act on that at once.
        retry_s = max(snapshot.ranks[rank].seen.link_retry_s for rank in wait.members)
        again = all(map(set_up.inits_again, views))
        left = idle_or_busy(
            min(view.counted_s(age_s) for view, age_s in ages),
            _idle_s(snapshot, waits, wait, inits_again=again),
            None,
            idle_limit_s=max(limits.idle_s(wait.timeout_s, None), retry_s),
            busy_limit_s=limits.busy_s(wait.timeout_s),
        )
        reason = CollectiveStuck(wait, waited_s, link_may_retry=waited_s < retry_s, inits_again=again)
        if left.seconds > 0:
            yield Countdown(line_key(views[0].site), [], reason, waited_s, left)
        else:
            # The links have carried a group before. Now each rank waits for the other to dial.
            yield Verdict(Incident.DEADLOCK if again else Incident.NETWORK, [], reason)


def after_error(snapshot: Snapshot, waits: Waits) -> Verdict | None:
    """Ranks have failed in a collective, and no rank has crashed, left or stayed away."""
    victims = [view for view in snapshot.ranks.values() if view.is_victim]
    if not victims:
        return None
    first = min(victims, key=lambda view: (view.ended_at is None, view.ended_at, view.rank))
    wait = waits.of[first.rank][0] if first.rank in waits.of else None
    reason = CollectiveFailed(first.rank, [view.rank for view in victims], wait)
    return Verdict(Incident.NETWORK, [], reason, proved=False)


def _is_held_up_elsewhere(wait: Wait, waits: Waits) -> bool:
    """A member that is through this collective, and only waits for ranks that are stuck, holds nobody up."""
    waiters = set(wait.waiters)
    for other in {other for rank in wait.members for other in waits.of.get(rank, ()) if other.awaited}:
        if not waiters.isdisjoint(other.waiters) or not waits.of.keys() >= other.awaited or waits.cycle:
            return True
    return False


def _idle_s(snapshot: Snapshot, waits: Waits, wait: Wait, *, inits_again: bool) -> float | None:
    """How long the collective has shown no sign of progress. None if that is not measured yet."""
    views = [snapshot.ranks[rank] for rank in wait.waiters]
    # Set-up is slow in a large job, and bytes on the move mean a slow link rather than a dead one.
    on_gloo_again = inits_again and all(backend == "gloo" for backend, _ in views[0].groups)
    if (wait.is_setup and not on_gloo_again) or any(view.seen.activity.network for view in views):
        return 0.0
    # A member that works on is not held up by any link. The recorder may show a call of its that never began.
    if any(snapshot.ranks[rank].seen.activity.cpu for rank in wait.members.difference(waits.of)):
        return 0.0
    if not all(view.seen.HasField("activity") for view in views):
        return None
    return min(map(_quiet_s, views))


def _quiet_s(view: RankView) -> float:
    """A rank that waits on a GPU spins a core, so there only its traffic counts."""
    on_gpu = any(backend == "nccl" for backend, _ in view.groups)
    return view.seen.activity.network_idle_s if on_gpu else view.idle_s or 0.0
