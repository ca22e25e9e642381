"""`stall`: nobody waits, yet every rank is idle, or blocked on storage or a server.

Healthy jobs do that too. So it is reported at the hang timeout, and acted on only after --stall-timeout.
"""

from __future__ import annotations

import math

from nccl_supervisor.proto.v1.observation_pb2 import Heartbeat, Look
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.reasons import Stall
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.time_left import TimeLeft, exactly, idle_or_busy, last_of
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Waits

# The line of a rank that holds the GIL takes a stack dump, for which the report waits this long.
_STACK_DUMP_S = 3.0


def find(snapshot: Snapshot, waits: Waits, limits: Limits) -> Finding | None:
    alive = snapshot.alive
    timed = all(
        view.watched and view.seen.heartbeat.phase in (Heartbeat.STARTING, Heartbeat.TRAINING) for view in alive
    )
    if waits.all or not alive or not timed or not (idle_s := min(blocked_s(view) or 0.0 for view in alive)):
        return None
    reason = Stall(idle_s, limits.stall_timeout_s)
    verdict = Verdict(Incident.STALL, [], reason)
    overdue_s = min(_past_report_s(view, idle_s, limits) for view in alive)
    if limits.stall_timeout_s is None and overdue_s < 0:
        return None
    left = last_of([_time_left(view, limits) for view in alive])
    if left.seconds <= 0:
        return verdict
    silent = [view.rank for view in alive if view.seen.silent and view.site is None]
    noted = verdict if overdue_s >= (_STACK_DUMP_S if silent else 0) else None
    return Countdown(Incident.STALL, silent, reason, idle_s, left, noted=noted)


def blocked_s(view: RankView) -> float | None:
    """How long it has used no CPU and moved no bytes. 0 if it does, and None if that is not measured yet."""
    if view.lost or view.has_gpu_work:
        return 0.0
    return view.seen.activity.still_s if view.seen.activity.HasField("still_s") else view.idle_s


def _past_report_s(view: RankView, idle_s: float, limits: Limits) -> float:
    """How far the rank is past the time at which a stall is worth reporting."""
    # A server may take its time over a reply, as it may when the other ranks wait for this one.
    awaits_reply = view.look is not None and view.look.doing == Look.NETWORK_CALL
    limit_s = _busy_s(view, limits) if awaits_reply else limits.report_s
    is_training = view.seen.heartbeat.phase == Heartbeat.TRAINING and not view.awaits_kept_state
    return view.counted_s(idle_s) - limit_s if is_training else -math.inf


def _time_left(view: RankView, limits: Limits) -> TimeLeft:
    if limits.stall_timeout_s is None:
        return exactly(math.inf)
    # A wait for storage or for a server counts as work, so it gets the busy timeout at least.
    limit_s = limits.stall_timeout_s if view.idle_s else max(limits.stall_timeout_s, _busy_s(view, limits))
    idle_s = view.idle_s or blocked_s(view) or 0.0
    # A rank that has stood still for longer than it has been idle may be one that wakes to poll.
    still_s = max(view.seen.heartbeat.still_s, idle_s)
    return idle_or_busy(view.counted_s(still_s), idle_s, view.rank, idle_limit_s=limit_s, busy_limit_s=math.inf)


def _busy_s(view: RankView, limits: Limits) -> float:
    return limits.busy_s(max((group.timeout_s for group in view.groups.values()), default=0.0))
