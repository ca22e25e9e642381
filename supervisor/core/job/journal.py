"""A job's incidents, each from its verdict to its outcome."""

from __future__ import annotations

from collections.abc import Callable, Hashable

from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.v1.keeping_pb2 import Resumption
from nccl_supervisor.proto.v1.node_record_pb2 import LogTail, Output
from nccl_supervisor.proto.v1.report_pb2 import BadNumbers, Incident, Report
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec, Notice, Plan, Ready
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.diagnosis.reasons import Divergence, NotFinite
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.job import reporting
from nccl_supervisor.supervisor.core.job.records import MAX_LOGGED_RANKS, Records
from nccl_supervisor.supervisor.core.job.timeline import Timeline
from nccl_supervisor.supervisor.core.wording import budget as budget_words
from nccl_supervisor.supervisor.core.wording import endings, job_log
from nccl_supervisor.supervisor.core.wording.verdicts import describe

_REPEATS_TOLD_FROM = 3
# An incident's result only moves forward in this list, so the later of two copies can be told.
_RESULTS_IN_ORDER = [
    Incident.OUT_OF_REACH,
    Incident.NOTED,
    Incident.NOT_RESTARTED,
    Incident.RESTARTING,
    Incident.RESTARTED,
    Incident.RECOVERED,
]


class Journal:
    """The incidents, oldest first, and the timeline that says what each has cost."""

    def __init__(self, spec: JobSpec, max_restarts: Callable[[], int], now: float, unix_time: float) -> None:
        self.incidents: list[Incident] = []
        self.changes = 0  # That this supervisor has made, and that should be published at once.
        self.timeline = Timeline(now, unix_time)
        self.records = Records()
        self.last_output: list[LogTail] = []
        self._spec = spec
        self._max_restarts = max_restarts

    @property
    def is_out_of_reach(self) -> bool:
        return self._open_with(Incident.OUT_OF_REACH) is not None

    def has_noted(self, verdict: Verdict, attempt: int) -> bool:
        return (attempt, verdict.kind, tuple(verdict.ranks)) in map(_fault, self.incidents)

    def stall_like(self, verdict: Verdict, watch: Watch, attempt: int, now: float) -> Incident | None:
        """A stall that this attempt has had before, at the same lines."""
        lines = describe(verdict, watch.snapshot(now)).details
        stalls = (each for each in self.incidents if (each.attempt, each.kind) == (attempt, Incident.STALL))
        return next((each for each in stalls if each.details[: len(lines)] == lines), None)

    def fault_of(self, attempt: int) -> Incident | None:
        """The incident that ended this attempt."""
        return next((each for each in reversed(self.incidents) if _fault(each) == attempt), None)

    def open(
        self,
        verdict: Verdict,
        result: Incident.Result.ValueType,
        watch: Watch,
        attempt: int,
        restarts: int,
        now: float,
        repeats: int = 0,
        outcome: str = "",
    ) -> Notice:
        snapshot = watch.snapshot(now)
        unheard = [view for view in snapshot.alive if view.look is None and view.seen.heartbeat.seems_waiting]
        more = sum(not (view.lost or view.seen.silent) for view in unheard)
        words = describe(verdict, snapshot)
        incident = Incident(
            attempt=attempt,
            kind=verdict.kind,
            ranks=verdict.ranks,
            action=_action(result, verdict),
            result=result,
            summary=words.summary,
            details=[*words.details, *([job_log.unasked_waiters(more)] if more else [])],
            hint=words.hint,
            evidence=reporting.evidence(snapshot, verdict.ranks),
            at=now + self.timeline.unix_offset,
            repeats=repeats,
            logs=self.records.files(attempt, verdict.ranks[:MAX_LOGGED_RANKS] or [0]),
        )
        if repeats >= _REPEATS_TOLD_FROM:
            incident.details.insert(0, budget_words.repeats(repeats, self._spec))
        if isinstance(reason := verdict.reason, Divergence | NotFinite):
            numbers = BadNumbers(clean_step=reason.clean_step, bad_step=reason.bad_step, parameter=reason.name)
            incident.bad_numbers.CopyFrom(numbers)
        incident.outcome = outcome or endings.first_outcome(incident, self._spec, restarts, self._max_restarts())
        self.incidents.append(incident)
        self.changes += 1
        reporting.make_room(self.incidents)
        notice = Notice(text=job_log.incident(incident, self._spec), incident_at=incident.at)
        notice.output_ranks.extend(dict.fromkeys([*verdict.ranks[:MAX_LOGGED_RANKS], 0]))
        if result != Incident.NOTED:
            self.timeline.open_incident(incident, watch.onset(now), now)
            self._note_unsaved_work(incident, watch.observed)
            notice.ends_attempt = result != Incident.OUT_OF_REACH
            culprit = snapshot.ranks[verdict.ranks[0]] if verdict.ranks else None
            if culprit and culprit.look and culprit.look.HasField("error"):
                notice.traceback, notice.traceback_rank = culprit.look.error.traceback, culprit.rank
        return notice

    def note_output(self, output: Output) -> None:
        if not output.incident_at:
            self.last_output = reporting.with_newer_tails([], output.tails)
        elif incident := next((each for each in reversed(self.incidents) if each.at == output.incident_at), None):
            reporting.add_output(incident, output.tails)

    def note_teardown(self, answers: list[Ready], ordered_at: float, now: float) -> None:
        if (incident := self.timeline.incident) and not incident.phases.HasField("kill_s"):
            incident.aborted = sum(ready.aborted for ready in answers)
            incident.recorder_dumps = plain(next(filter(None, (ready.recorder_dumps for ready in answers)), ""))
            aborted_at = ordered_at + max((ready.abort_s for ready in answers), default=0.0)
            self.timeline.end_phase("abort_s", min(now, aborted_at))
            self.timeline.end_phase("kill_s", now)

    def note_cut_saves(self, attempt: int, ranks: list[int], text: str) -> None:
        if (incident := self.fault_of(attempt)) and not incident.cut_saves:
            incident.cut_saves.extend(ranks)
            incident.details.append(text)
            self.changes += 1

    def begin_pair_check(self, incident: Incident) -> None:
        incident.pair_check.SetInParent()
        self.changes += 1

    def end_pair_check(self, incident: Incident, details: list[str], *, took_s: float) -> None:
        incident.details.extend(details)
        incident.pair_check.took_s = took_s
        self.changes += 1

    def note_restart(self, restarts: int, *, killed: int) -> None:
        if incident := self._open_with(Incident.RESTARTING):
            incident.result = Incident.RESTARTED
            incident.outcome = endings.restarted(
                restarts, self._max_restarts(), aborted=incident.aborted, killed=killed
            )

    def note_training(self, now: float) -> Incident | None:
        """Returns the incident that the job has recovered from just now."""
        incident = self._open_with(Incident.RESTARTED)
        if not self.timeline.note_training(now):
            return None
        self.changes += 1
        if incident:
            incident.result, incident.recovery_s = Incident.RECOVERED, now + self.timeline.unix_offset - incident.at
            incident.outcome = endings.recovered(incident)
        return incident

    def note_resumption(self, resumption: Resumption, attempt: int) -> None:
        """It may come before or after the attempt's first collective."""
        if (incident := self.fault_of(attempt - 1)) and not incident.HasField("resumption"):
            incident.resumption.CopyFrom(resumption)
            incident.lost_s += resumption.repeated_s
            incident.probably_repeated_s, incident.no_save_seen = 0.0, False
            incident.outcome = endings.resumed(incident)
            self.changes += 1

    def note_reached_again(self) -> Incident | None:
        """The members were out of reach, and went on with the attempt meanwhile."""
        if incident := self._open_with(Incident.OUT_OF_REACH):
            incident.action, incident.result, incident.outcome = Incident.NONE, Incident.NOTED, endings.REACHED_AGAIN
            incident.lost_s, self.timeline.incident = 0.0, None
            incident.ClearField("phases")
            self.timeline.reopen_attempt()
            self.changes += 1
        return incident

    def note_given_up_for_dead(self, restarts: int) -> None:
        """The members are out of reach, and other nodes take their places."""
        if incident := self._open_with(Incident.OUT_OF_REACH):
            self._plan_restart(incident, restarts)

    def note_end(self, plan: Plan, now: float) -> None:
        if incident := self._open_with(Incident.RESTARTING):
            incident.action, incident.result = Incident.FAIL, Incident.NOT_RESTARTED
            incident.outcome = endings.not_restarted(plan)
        elif incident := self._open_with(Incident.OUT_OF_REACH):
            incident.action = Incident.FAIL
        self.timeline.end_job(now)

    def inherit(self, report: Report, *, overrules: bool = False) -> None:
        """Takes over what an earlier supervisor recorded, with as much of the evidence as is left.

        Two supervisors may each have recorded the same fault. Ours stays, unless the report `overrules` it.
        """
        if report.id != self._spec.id:
            return
        self.timeline.inherit(report)
        self.records.inherit(report)
        known = {incident.at: incident for incident in self.incidents}
        theirs = {incident.at for incident in report.incidents}
        only_ours = {_fault(incident): incident for incident in self.incidents if incident.at not in theirs}
        for incident in report.incidents:
            if own := known.get(incident.at):
                _merge(own, incident)
            elif (twin := only_ours.get(_fault(incident))) is None or overrules:
                known[incident.at] = Incident.FromString(incident.SerializeToString())
                if twin:
                    known.pop(twin.at, None)
        self.incidents = sorted(known.values(), key=lambda incident: (incident.attempt, incident.at))
        reporting.make_room(self.incidents)

    def resume(self, attempt: int, restarts: int) -> None:
        """Carries on with the inherited incident that the job has not yet recovered from, if there is one."""
        acted_on = (incident for incident in reversed(self.incidents) if incident.HasField("phases"))
        self.timeline.resume(next(acted_on, None))
        if (incident := self.timeline.incident) is None:
            return
        from_earlier_release = incident.result == Incident.NO_RESULT and incident.action == Incident.RESTART
        if from_earlier_release or incident.result == Incident.NOT_RESTARTED:  # That ending has been taken back.
            self._plan_restart(incident, restarts)
        if incident.attempt < attempt:
            self.note_restart(restarts, killed=0)

    def _note_unsaved_work(self, incident: Incident, ranks: ObservedRanks) -> None:
        """With keep(), the next attempt tells us what it repeats."""
        is_watched = any(seen.HasField("saves") for seen in ranks.seen.values())
        was_training = incident.action != Incident.NONE and incident.result != Incident.TRAINING_WAS_OVER
        if is_watched and was_training and not ranks.keeping:
            incident.probably_repeated_s = self.timeline.trained_since(ranks.saved_at)
            incident.no_save_seen = ranks.saved_at is None

    def _plan_restart(self, incident: Incident, restarts: int) -> None:
        incident.action, incident.result = Incident.RESTART, Incident.RESTARTING
        incident.outcome = endings.first_outcome(incident, self._spec, restarts, self._max_restarts())

    def _open_with(self, result: Incident.Result.ValueType) -> Incident | None:
        incident = self.timeline.incident
        return incident if incident and incident.result == result else None


def _action(result: Incident.Result.ValueType, verdict: Verdict) -> Incident.Action.ValueType:
    if result == Incident.RESTARTING:
        return Incident.RESTART
    return (
        Incident.NONE
        if result in (Incident.NOTED, Incident.OUT_OF_REACH) or verdict.scripts_returned
        else Incident.FAIL
    )


def _fault(incident: Incident) -> Hashable:
    """Only one fault ends an attempt."""
    ends_attempt = incident.HasField("phases") and incident.result != Incident.OUT_OF_REACH
    return incident.attempt if ends_attempt else (incident.attempt, incident.kind, tuple(incident.ranks))


def _merge(own: Incident, other: Incident) -> None:
    """Keeps the later of two copies of one incident, and the evidence of either."""
    fuller = max(own.evidence, other.evidence, key=lambda each: (bool(each.ranks), bool(each.pairs), len(each.output)))
    evidence = fuller.SerializeToString()
    if _progress(other) > _progress(own):
        own.CopyFrom(other)
    if evidence:
        own.evidence.ParseFromString(evidence)


def _progress(incident: Incident) -> tuple[int, ...]:
    result = _RESULTS_IN_ORDER.index(incident.result) if incident.result in _RESULTS_IN_ORDER else -1
    phases = len(incident.phases.ListFields())
    pair_check = incident.HasField("pair_check") + incident.pair_check.HasField("took_s")
    return incident.HasField("recovery_s"), result, phases, pair_check, incident.HasField("resumption")
