"""A job's restarts, and what a verdict costs it: a restart, a longer back-off, and more patience in the next attempt.

The count of restarts used never falls, since scripts read it to tell a first start, and a takeover believes the highest
that it hears of. So a renewal raises the limit instead.
"""

from __future__ import annotations

from typing import NamedTuple

from nccl_supervisor.proto import backoff
from nccl_supervisor.proto.v1.job_state_pb2 import JobState
from nccl_supervisor.proto.v1.observation_pb2 import Frame
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec, Plan
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.job import plans, repeats
from nccl_supervisor.supervisor.core.wording import budget as words


class Charge(NamedTuple):
    """What follows from a verdict, and how often in a row its failure has come."""

    result: Incident.Result.ValueType
    plan: Plan
    repeats: int = 0


def limit(state: JobState, spec: JobSpec) -> int:
    given = state.budget.max_restarts if state.budget.HasField("max_restarts") else spec.max_restarts
    return max(given + state.budget.renewed, state.restarts) if state.HasField("budget") else given


def left(state: JobState, spec: JobSpec) -> int:
    return max(limit(state, spec) - state.restarts, 0)


def charge(state: JobState, spec: JobSpec, verdict: Verdict, snapshot: Snapshot, lasted_s: float) -> Charge:
    """Counts the verdict in `state`."""
    state.ClearField("last_hang")
    if verdict.kind == Incident.HANG and (site := snapshot.ranks[verdict.ranks[0]].site):
        state.last_hang.CopyFrom(Frame(file=site.file, line=site.line))
    state.short_attempts = backoff.count_short(state.short_attempts, lasted_s)
    if verdict.scripts_returned:
        return Charge(Incident.TRAINING_WAS_OVER, plans.success(state.restarts))
    if verdict.in_teardown:
        return Charge(Incident.TRAINING_WAS_OVER, plans.failure(Report.FAULT))
    if verdict.ends_job_as:
        return Charge(verdict.ends_job_as, plans.failure(Report.FAULT))
    count = repeats.count(state.repeats, verdict, snapshot, lasted_s)
    if view := _asks_not_to_restart(spec, verdict, snapshot):
        plan = plans.failure(Report.FAULT, words.asked_not_to_restart(view.rank, view.status), view.status)
        return Charge(Incident.ASKED_NOT_TO_RESTART, plan, count)
    if not left(state, spec):
        return Charge(Incident.NO_RESTART_LEFT, plans.failure(Report.FAULT), count)
    if 0 < spec.max_repeats <= count:
        return Charge(Incident.TOO_MANY_REPEATS, plans.failure(Report.FAULT, words.same_failure(count)), count)
    state.restarts += 1
    return Charge(Incident.RESTARTING, plans.restart(), count)


def backoff_s(state: JobState, spec: JobSpec) -> float:
    return backoff.delay_s(state.short_attempts, spec.max_backoff_s)


def limits(state: JobState, spec: JobSpec) -> Limits:
    return Limits(
        hang_timeout_s=spec.hang_timeout_s if spec.HasField("hang_timeout_s") else None,
        busy_timeout_s=spec.busy_timeout_s if spec.HasField("busy_timeout_s") else None,
        stall_timeout_s=spec.stall_timeout_s if spec.HasField("stall_timeout_s") else None,
        node_timeout_s=spec.node_timeout_s,
        restart_left=left(state, spec) > 0,
        last_hang=(state.last_hang.file, state.last_hang.line) if state.HasField("last_hang") else None,
    )


def _asks_not_to_restart(spec: JobSpec, verdict: Verdict, snapshot: Snapshot) -> RankView | None:
    """Whether a victim's status arrives before the verdict is a matter of chance, so it never counts."""
    asking = (view for view in snapshot.ranks.values() if view.status in spec.no_restart_statuses)
    return next((view for view in asking if not (view.is_victim and verdict.ranks) or view.rank in verdict.ranks), None)
