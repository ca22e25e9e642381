"""What a verdict costs a job: a restart, a longer back-off, and more patience in the next attempt."""

from __future__ import annotations

from nccl_supervisor.proto.v1.job_state_pb2 import JobState
from nccl_supervisor.proto.v1.observation_pb2 import Frame
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec, Plan
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.job import plans

_SHORT_ATTEMPT_S = 60.0
_RESTARTS_WITHOUT_BACKOFF = 2


def has_restart_left(state: JobState, spec: JobSpec) -> bool:
    return state.restarts < spec.max_restarts


def charge(
    state: JobState, spec: JobSpec, verdict: Verdict, snapshot: Snapshot, lasted_s: float
) -> tuple[Incident.Result.ValueType, Plan]:
    """Counts the verdict in `state`, and returns what follows from it."""
    state.ClearField("last_hang")
    if verdict.kind == Incident.HANG and (site := snapshot.ranks[verdict.ranks[0]].site):
        state.last_hang.CopyFrom(Frame(file=site.file, line=site.line))
    state.short_attempts = state.short_attempts + 1 if lasted_s < _SHORT_ATTEMPT_S else 0
    if verdict.scripts_returned:
        return Incident.TRAINING_WAS_OVER, plans.success(state.restarts)
    if verdict.in_teardown:
        return Incident.TRAINING_WAS_OVER, plans.failure(Report.FAULT)
    if not has_restart_left(state, spec):
        return Incident.NO_RESTART_LEFT, plans.failure(Report.FAULT)
    state.restarts += 1
    return Incident.RESTARTING, plans.restart()


def backoff_s(state: JobState, spec: JobSpec) -> float:
    doublings = min(state.short_attempts - _RESTARTS_WITHOUT_BACKOFF - 1, 30)
    return min(2.0**doublings, spec.max_backoff_s) if doublings >= 0 else 0.0


def limits(state: JobState, spec: JobSpec) -> Limits:
    return Limits(
        hang_timeout_s=spec.hang_timeout_s if spec.HasField("hang_timeout_s") else None,
        busy_timeout_s=spec.busy_timeout_s if spec.HasField("busy_timeout_s") else None,
        stall_timeout_s=spec.stall_timeout_s if spec.HasField("stall_timeout_s") else None,
        node_timeout_s=spec.node_timeout_s,
        restart_left=has_restart_left(state, spec),
        last_hang=(state.last_hang.file, state.last_hang.line) if state.HasField("last_hang") else None,
    )
