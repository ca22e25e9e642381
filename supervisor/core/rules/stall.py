"""`stall`: nobody waits, yet every rank is idle. Healthy jobs do that too, so it needs --stall-timeout."""

from __future__ import annotations

from nccl_supervisor.proto.text import seconds_text
from nccl_supervisor.proto.v1.observation_pb2 import Heartbeat
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis import limits as timing
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Waits
from nccl_supervisor.supervisor.core.rules import hang

_HINT = "Look at what all ranks depend on, such as storage. If it is only slow, raise --stall-timeout."


def find(snapshot: Snapshot, waits: Waits, limits: Limits) -> Finding | None:
    alive = snapshot.alive
    timed = all(
        view.watched and view.seen.heartbeat.phase in (Heartbeat.STARTING, Heartbeat.TRAINING) for view in alive
    )
    if limits.stall_timeout_s is None or waits.all or not alive or not timed:
        return None
    if not (idle_s := min(timing.idle_for_s(view) for view in alive)):
        return None
    text = f"every rank has been idle for {seconds_text(idle_s)}, and none waits for another"
    if idle_s < limits.stall_timeout_s:
        return Countdown("stall", text, idle_s, limits.stall_timeout_s - idle_s)
    details = hang.state_lines(snapshot, [view.rank for view in alive])
    return Verdict(Incident.STALL, [], text, details, _HINT)
