"""What the end of one attempt means for the next: how far the job had come, and whether its state can be trusted."""

from __future__ import annotations

from nccl_supervisor.proto.v1.job_state_pb2 import KeptPast
from nccl_supervisor.proto.v1.keeping_pb2 import KeepOrder
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.proto.v1.supervisor_pb2 import Plan
from nccl_supervisor.supervisor.core.diagnosis.signature import signature
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView
from nccl_supervisor.supervisor.core.keeping import pace
from nccl_supervisor.supervisor.core.keeping.coordinator import Coordinator


def close_attempt(
    past: KeptPast, attempt: Coordinator, plan: Plan, incident: Incident | None
) -> KeptPast.Ban.ValueType:
    """Brings `past` up to date. Returns why the next attempt must not restore, if it must not."""
    if plan.state == Report.SUCCEEDED and not plan.may_be_unfinished:
        past.ClearField("reached_step")
        past.ClearField("fault")
        return KeptPast.FINISHED
    if any(rank.unloadable for rank in attempt.ranks.values()):
        if _is_from_keep_dir(attempt):
            past.keep_dir_banned_up_to = attempt.last_id
        past.superseded_below = attempt.last_id + 1  # Replicas would bring it back.
    fault = _signature(incident) if incident else ""
    same_again = bool(fault) and fault == past.fault and attempt.step <= past.reached_step
    past.fault = fault
    if any(rank.HasField("first_step") for rank in attempt.ranks.values()):
        past.reached_step, past.step_s = attempt.step, pace.step_s(attempt.ranks.values()) or past.step_s
    return KeptPast.SAME_FAULT if same_again and _has_used_kept_state(attempt) else KeptPast.NO_BAN


def ban(past: KeptPast, attempt: Coordinator, why: KeptPast.Ban.ValueType) -> None:
    """After the same fault twice, the next older source is tried. A later launch may have a mended script."""
    past.banned_up_to, past.ban = attempt.last_id, why
    if why != KeptPast.SAME_FAULT:
        past.retired_up_to = past.banned_up_to
    if why != KeptPast.SAME_FAULT or _is_from_keep_dir(attempt):
        past.keep_dir_banned_up_to = past.banned_up_to


def _is_from_keep_dir(attempt: Coordinator) -> bool:
    decision = attempt.agreement.decision
    return (decision is not None and decision.from_keep_dir) or any(r.from_keep_dir for r in attempt.ranks.values())


def _has_used_kept_state(attempt: Coordinator) -> bool:
    """Loading it may be the very thing that fails."""
    told_to = attempt.order is not None and attempt.order.kind == KeepOrder.RESTORE and attempt.order.snapshot != 0
    return told_to or any(rank.restored for rank in attempt.ranks.values())


def _signature(incident: Incident) -> str:
    blamed = (
        RankView(seen.rank, "", seen, seen.look) for seen in incident.evidence.ranks if seen.rank in incident.ranks
    )
    return signature(incident.kind, next(blamed, None))
