"""`network`: every member has started the same collective, and it fails or never ends."""

from __future__ import annotations

from collections.abc import Iterator

from nccl_supervisor.proto.text import plain, ranks_text, seconds_text
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis import limits as timing
from nccl_supervisor.supervisor.core.diagnosis import phrases
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait, Waits

_HINT = "No rank is missing, so check the links, the firewall and NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows more."


def find(snapshot: Snapshot, waits: Waits, limits: Limits) -> Iterator[Finding]:
    # A collective may run late because a member is held up elsewhere. Then that is the wait to time.
    if any(_is_held_up_elsewhere(wait, waits) for wait in waits.all if not wait.awaited):
        return
    for wait in waits.all:
        if wait.awaited or wait.unsure:
            continue
        views = [snapshot.ranks[rank] for rank in wait.waiters]
        waited_s = min(min(view.look.parked_s, view.timed_s) for view in views if view.look)
        # Set-up is slow in a large job, and bytes on the move mean a slow link rather than a dead one.
        flowing = any(view.seen.activity.network or not view.seen.HasField("activity") for view in views)
        # A member that works on is not held up by any link. The recorder may show a call of its that never began.
        working = any(snapshot.ranks[rank].seen.activity.cpu for rank in wait.members.difference(waits.of))
        patient = wait.is_setup or flowing or working
        # If InfiniBand's retries run out, NCCL fails, and we act on that at once.
        retry_s = max(snapshot.ranks[rank].seen.link_retry_s for rank in wait.members)
        left_s = timing.time_left_s(
            waited_s,
            0.0 if patient else min(_quiet_s(view, waited_s) for view in views),
            idle_limit_s=max(limits.idle_s(wait.timeout_s, None), retry_s),
            busy_limit_s=limits.busy_s(wait.timeout_s),
        )
        text = f"every rank has started {phrases.what(wait)}, and it has not ended after {seconds_text(waited_s)}"
        if left_s > 0:
            text += "; InfiniBand may still be retrying" if waited_s < retry_s else ""
            yield Countdown(phrases.at(views[0]), text, waited_s, left_s)
        else:
            yield Verdict(Incident.NETWORK, [], text, phrases.waiter_lines(snapshot, wait), _HINT)


def after_error(snapshot: Snapshot, waits: Waits) -> Verdict | None:
    """Ranks have failed in a collective, and no rank has crashed, left or stayed away."""
    victims = [view for view in snapshot.ranks.values() if view.is_victim]
    if not victims:
        return None
    first = min(victims, key=lambda view: (view.ended_at is None, view.ended_at, view.rank))
    place = phrases.what(waits.of[first.rank][0]) if first.rank in waits.of else "a collective"
    ranks = [view.rank for view in victims]
    summary = f"{place} {'timed out' if first.timed_out else 'failed'} on {ranks_text(ranks)}, and no rank is to blame"
    said = (
        phrases.error_text(first.error)
        if first.error
        else f"PyTorch's watchdog: {plain(first.seen.heartbeat.watchdog_error)}"
    )
    details = [f"rank {first.rank} failed first{phrases.at(first)}", said]
    return Verdict(Incident.NETWORK, [], summary, details, _HINT, proved=False)


def _is_held_up_elsewhere(wait: Wait, waits: Waits) -> bool:
    return any(other.awaited for rank in wait.members for other in waits.of.get(rank, ()))


def _quiet_s(view: RankView, waited_s: float) -> float:
    """A rank that waits on a GPU spins a core, so there only the wait's own age counts."""
    on_gpu = any(backend == "nccl" for backend, _ in view.groups)
    return min(waited_s, view.seen.activity.network_idle_s) if on_gpu else timing.idle_for_s(view)
