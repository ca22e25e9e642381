"""Gathers a job's state into one JobState for agents and the history to keep, and reads such a copy back."""

from __future__ import annotations

import itertools
import math

from google.protobuf.message import DecodeError

from nccl_supervisor.proto.v1.job_state_pb2 import JobState
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import StateCopy
from nccl_supervisor.supervisor.core.job import admission, phases
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.layout import is_sound

STATE_VERSION = 1
_MAX_MEMBERS_IN_SHORT_COPY = 64


def gather(life: Lifecycle, report: Report, now: float) -> JobState:
    """`report` is the job's, as of now."""
    state = JobState(
        version=STATE_VERSION,
        spec=life.spec,
        hold_left_s=life.held_until - now if math.isfinite(life.held_until) else None,
        backoff_left_s=max(life.backoff_until - now, 0.0),
        strikes=life.roster.strikes.values(),
        members=life.roster.describe_members(),
        killed=sorted(life.killed),
        history=Report(id=report.id, started_at=report.started_at, updated_at=report.updated_at),
    )
    state.MergeFrom(life.state)
    state.history.training_s = report.training_s
    state.history.attempts.extend(report.attempts)
    state.history.incidents.extend(report.incidents)
    for incident in state.history.incidents:
        incident.ClearField("evidence")
    return state


def shorten_history(state: JobState) -> None:
    del state.history.incidents[:-1], state.history.attempts[:-1]
    state.history.ClearField("training_s")


def shorten_members(state: JobState) -> None:
    """The others need no entry: each agent's greeting says which place it has."""
    marked = (each for each in state.members if each.written_off or each.finished or each.HasField("leaving"))
    kept = list(itertools.islice(marked, _MAX_MEMBERS_IN_SHORT_COPY))
    del state.members[:], state.killed[:]
    state.members.extend(kept)


def pack(state: JobState) -> StateCopy:
    return StateCopy(term=state.term, revision=state.revision, job_state=state.SerializeToString())


def unpack(copy: StateCopy, job_id: str) -> JobState | None:
    """With its times as of now. None if it is damaged, of another job, or of a version that we cannot read."""
    try:
        state = JobState.FromString(copy.job_state)
    except DecodeError:
        return None
    if state.HasField("hold_left_s"):
        state.hold_left_s -= copy.age_s
    state.backoff_left_s -= copy.age_s
    return state if state.version == STATE_VERSION and state.spec.id == job_id and _is_sound(state) else None


def _is_sound(state: JobState) -> bool:
    if not (math.isfinite(state.hold_left_s + state.backoff_left_s) and admission.has_sound_durations(state.spec)):
        return False
    if not state.HasField("attempt"):
        return state.phase == phases.WAITING
    return is_sound(state.start) and state.phase in (*phases.LIVE, *phases.STOPPING, *phases.BETWEEN_ATTEMPTS)
