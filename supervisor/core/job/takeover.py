"""How a supervisor carries on with a job that an earlier one ran.

The history and each agent's greeting may hold a state. The one that is furthest along counts. Nothing is decided until
every node has had time to report. Even when all the members of a state are there, the next greeting may show that other
nodes have replaced them since.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from nccl_supervisor.proto import timeouts
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.job_state_pb2 import JobState
from nccl_supervisor.proto.v1.observation_pb2 import Exit, RankObservation
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.job import copies, phases, plans
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.job.publisher import Publisher

_GREETING_PER_NODE_S = 0.002
_STAGES = (phases.LIVE, phases.STOPPING, phases.BETWEEN_ATTEMPTS)
# The Lifecycle holds these in other forms.
_HELD_ELSEWHERE = ("version", "spec", "hold_left_s", "backoff_left_s", "strikes", "members", "killed", "history")


class Takeover:
    """Whether the job is RECOVERING, until when, and the highest term of the supervisors before us."""

    def __init__(self, life: Lifecycle, publisher: Publisher) -> None:
        self.deadline: float | None = None  # Set while the job is RECOVERING.
        self.last_report: Report | None = None  # If the job had ended under an earlier supervisor.
        self._life = life
        self._publisher = publisher
        self._highest_term = 0
        self._members_known = 0  # By name, in the state that we took.

    def read_history(self, report: Report, copy: pb.StateCopy | None, now: float) -> None:
        life = self._life
        life.journal.inherit(report)
        ending = pb.Plan(state=report.state, exit_status=report.exit_status, text=report.ending)
        ending.cause, ending.reason = report.ending_cause, report.ending_reason
        life.state = JobState()
        if plans.is_ending(ending):
            life.state, self.last_report = JobState(phase=phases.ENDED, plan=ending), report
            self._publisher.inherit_ending(copy, now)
        elif copy and (state := copies.unpack(copy, life.spec.id)):
            self._take(state, now)

    def read_greeting(self, hello: pb.Hello, attempt: int, now: float) -> None:
        life = self._life
        if takes_back(life.state.plan.cause, hello):
            self._take_back_ending(now)
        if hello.job.id == life.spec.id:  # Otherwise it is new to this job.
            self._highest_term = max(self._highest_term, hello.state.term)
            if life.state.phase != phases.ENDED:
                self._learn_from(hello, attempt, now)
        if self.deadline is None and life.out.term < max(self._highest_term, 1):
            self._raise_term(now)

    def finish_if_due(self, now: float) -> bool:
        """Returns whether the job has left RECOVERING just now."""
        life = self._life
        if self.deadline is None or now < self.deadline:
            return False
        self.deadline, life.phase_since, life.stopping_since = None, now, now
        self._raise_term(now)
        life.journal.resume(life.state.attempt, life.state.restarts)
        if watch := life.live_watch:
            if not life.journal.is_out_of_reach:
                life.journal.timeline.reopen_attempt()
            if life.state.had_pause:  # We do not know when it ended.
                watch.observed.reset_timeouts(now)
        elif life.watch:
            life.journal.timeline.end_attempt(now)
        return True

    def _take_back_ending(self, now: float) -> None:
        """What was decided before it still holds, except a restart that the attempt did not need."""
        life = self._life
        life.state, life.has_own_attempt, self.last_report = JobState(), False, None
        before = copies.unpack(self._publisher.last_copy(now), life.spec.id)
        if before and not before.may_still_train:
            self._take(before, now)

    def _learn_from(self, hello: pb.Hello, attempt: int, now: float) -> None:
        life = self._life
        life.journal.inherit(hello.report)
        kept = copies.unpack(hello.state, life.spec.id)
        if kept and kept.spec_agent == hello.agent_id:  # A sidecar may have been started again with other flags.
            kept.spec.CopyFrom(hello.job)
        if kept:
            life.journal.inherit(kept.history)
        if hello.joined or hello.HasField("start"):
            newest = max(filter(None, (kept, _state_implied_by(hello, attempt))), key=_progress)
            if self._prefers(newest):
                self._take(newest, now)
        if hello.HasField("start"):
            life.highest_attempt = max(life.highest_attempt, attempt)
            life.state.restarts = max(life.state.restarts, hello.start.restarts, hello.plan.restarts)

    def _prefers(self, theirs: JobState) -> bool:
        life = self._life
        # What we have started, or been told to stop, yields only to a supervisor that has come after us.
        committed = life.has_own_attempt or (life.state.plan.final and self.deadline is None)
        if committed and theirs.term <= life.state.term:
            return False
        return _progress(theirs) > _progress(life.state)._replace(members_known=self._members_known)

    def _raise_term(self, now: float) -> None:
        """With the clock, so that two supervisors that have never heard of each other do not share a term."""
        life = self._life
        term = max(self._highest_term + 1, int((now + life.journal.timeline.unix_offset) * 1000))
        life.state.term = life.out.term = term

    def _take(self, state: JobState, now: float) -> None:
        life = self._life
        # If we have run the job since this state was made, an operator may have changed its hold or its budget.
        ours_is_newer = self.deadline is None and life.attempt is not None and life.state.term > state.term
        same_attempt = life.state.start.id == state.start.id
        if state.version:
            self._take_settings(state, now)
            if not ours_is_newer:
                life.held_until = now + state.hold_left_s if state.HasField("hold_left_s") else -math.inf
        else:  # An earlier release's greeting says nothing of these.
            state.short_attempts, state.spec_agent = life.state.short_attempts, life.state.spec_agent
        if (ours_is_newer or not state.version) and life.state.HasField("budget"):
            state.budget.CopyFrom(life.state.budget)
        state.stop_wanted |= life.state.stop_wanted
        self._highest_term, self._members_known = max(self._highest_term, state.term), len(state.members)
        life.out.term, life.has_own_attempt = 0, False
        life.state = JobState.FromString(state.SerializeToString())
        for field in _HELD_ELSEWHERE:
            life.state.ClearField(field)  # type: ignore[arg-type]
        if self.deadline is None:
            self.deadline = now + timeouts.TAKEOVER_S + _GREETING_PER_NODE_S * state.start.nodes
        if state.HasField("attempt"):
            self._take_attempt(state, life.watch if same_attempt else None, now)

    def _take_settings(self, state: JobState, now: float) -> None:
        life = self._life
        life.spec.CopyFrom(state.spec)
        life.journal.inherit(state.history, overrules=True)
        life.roster.strikes = {record.agent: record for record in state.strikes}
        life.killed, life.backoff_until = set(state.killed), now + state.backoff_left_s

    def _take_attempt(self, state: JobState, watch: Watch | None, now: float) -> None:
        """`watch` is ours of the same attempt, if we have one."""
        life = self._life
        life.highest_attempt = max(life.highest_attempt, state.attempt)
        if life.spec.escorted:
            life.spec.max_restarts = state.start.max_restarts
        life.roster.restore_members(life.state.start, state.members, now)
        watch = watch or life.begin_watch(now)
        watch.observed.held_until = life.held_until
        for place, node in enumerate(life.roster.members):
            if node.lost_at is not None:
                watch.lose(place, now)
                continue
            watch.regain(place, node.name)
            if node.finished:
                ranks = [RankObservation(rank=rank, exit=Exit()) for rank in watch.observed.layout.ranks_of(place)]
                watch.observe(place, pb.Observations(ranks=ranks), now)


def has_run(hello: pb.Hello) -> bool:
    """Whether the node knows of an attempt of its job, as a member or as a spare."""
    kept = copies.unpack(hello.state, hello.job.id)
    return hello.HasField("start") or (kept is not None and kept.HasField("attempt"))


def takes_back(ending: Report.Cause.ValueType, hello: pb.Hello) -> bool:
    """Whether this greeting shows that the job had not ended after all."""
    return ending == Report.ALL_NODES_LOST and has_run(hello)


def _state_implied_by(hello: pb.Hello, attempt: int) -> JobState:
    """An agent of an earlier release keeps only its last Start and plan, and so does one under such a supervisor."""
    if not hello.HasField("start"):
        return JobState(revision=1)
    state = JobState(revision=1, phase=phases.STARTING, attempt=attempt, start=hello.start)
    state.restarts = max(hello.start.restarts, hello.plan.restarts)
    if hello.HasField("plan"):
        state.plan.CopyFrom(hello.plan)
        state.plan.final |= hello.plan.state in (Report.SUCCEEDED, Report.FAILED)
        if hello.plan.state == Report.STOPPED:
            state.phase, state.order.stop.signal = phases.SAVING, max(hello.plan.exit_status - 128, 0)
        else:
            state.phase = phases.FENCING
            state.order.fence.SetInParent()
    return state


class _Progress(NamedTuple):
    """Orders states. A supervisor may have missed its predecessor's last steps, so the term does not come first."""

    attempt: int
    is_final: bool
    stage: int
    term: int
    revision: int
    members_known: int


def _progress(state: JobState) -> _Progress:
    attempt = state.attempt if state.HasField("attempt") else -1
    stage = next(index for index, stage in enumerate(_STAGES) if state.phase in stage)
    return _Progress(attempt, state.plan.final, stage, state.term, state.revision, len(state.members))
