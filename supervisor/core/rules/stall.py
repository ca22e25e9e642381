"""`stall`: nobody waits, yet every rank is idle. Healthy jobs do that too, so it needs --stall-timeout."""

from __future__ import annotations

import math

from nccl_supervisor.proto.v1.observation_pb2 import Heartbeat
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.reasons import Stall
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.time_left import TimeLeft, idle_or_busy, last_of
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Waits


def find(snapshot: Snapshot, waits: Waits, limits: Limits) -> Finding | None:
    alive = snapshot.alive
    timed = all(
        view.watched and view.seen.heartbeat.phase in (Heartbeat.STARTING, Heartbeat.TRAINING) for view in alive
    )
    if limits.stall_timeout_s is None or waits.all or not alive or not timed:
        return None
    if not (idle_s := min(view.idle_s or 0.0 for view in alive)):
        return None
    left = last_of([_time_left(view, limits.stall_timeout_s) for view in alive])
    if left.seconds > 0:
        return Countdown(Incident.STALL, [], Stall(idle_s), idle_s, left)
    return Verdict(Incident.STALL, [], Stall(idle_s))


def _time_left(view: RankView, timeout_s: float) -> TimeLeft:
    # A rank that has stood still for longer than it has been idle may be one that wakes to poll.
    still_s = max(view.seen.heartbeat.still_s, view.idle_s or 0.0)
    return idle_or_busy(view.counted_s(still_s), view.idle_s, view.rank, idle_limit_s=timeout_s, busy_limit_s=math.inf)
