"""What a job does about the faults that its checks find: it reports each, and acts as its flags say."""

from __future__ import annotations

import dataclasses

from nccl_supervisor.proto.v1.job_state_pb2 import KeptPast
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.keeping import spoiled
from nccl_supervisor.supervisor.core.keeping.coordinator import Coordinator

_ACTS = (JobSpec.RESTART, JobSpec.FAIL)


def acts_on_bad_numbers(spec: JobSpec) -> bool:
    return spec.on_bad_numbers in _ACTS


def response(spec: JobSpec, verdict: Verdict) -> JobSpec.Response.ValueType:
    if verdict.kind == Incident.MISMATCH and verdict.proved:
        return spec.on_wrong_collective or JobSpec.RESTART
    if verdict.kind in (Incident.DIVERGENCE, Incident.NUMERIC) and acts_on_bad_numbers(spec):
        return spec.on_bad_numbers
    return JobSpec.REPORT


def mark_spoiled(past: KeptPast, keeping: Coordinator, verdict: Verdict) -> None:
    """A snapshot whose weights are not finite is never sealed, so that fault spoils none."""
    if isinstance(reason := verdict.reason, reasons.WrongCall | reasons.Divergence) and keeping.is_in_use:
        why = KeptPast.WRONG_COLLECTIVE if isinstance(reason, reasons.WrongCall) else KeptPast.DIVERGENCE
        spoiled.mark(past, clean_id=reason.clean_snapshot, last_id=keeping.last_id, why=why)


def with_ending(spec: JobSpec, past: KeptPast, keeping: Coordinator, verdict: Verdict) -> Verdict:
    """For a verdict that is acted on. If the job is to go on after bad numbers, `past` remembers their step."""
    if response(spec, verdict) == JobSpec.FAIL:
        return dataclasses.replace(verdict, ends_job_as=Incident.TOLD_TO_FAIL)
    if not isinstance(reason := verdict.reason, reasons.Divergence | reasons.NotFinite):
        return verdict
    good_until = reason.clean_step or 0
    # While only the loss is bad, steps are still kept. A restart from one of those begins beyond the bad step.
    only_loss = isinstance(reason, reasons.NotFinite) and not reason.name
    if past.HasField("bad_step") and (good_until < past.bad_step or (only_loss and good_until <= keeping.first_step)):
        return dataclasses.replace(verdict, ends_job_as=Incident.BAD_AGAIN)
    past.bad_step = reason.bad_step
    return verdict
