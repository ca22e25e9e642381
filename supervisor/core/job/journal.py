"""A job's incidents, and the few lines that the log says about them and about its nodes."""

from __future__ import annotations

import shlex

from nccl_supervisor.proto.text import count_text, incident_text, plain, ranks_text, seconds_text
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec, Notice, Ready
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.job import reporting
from nccl_supervisor.supervisor.core.job.roster import STRIKES_TO_SWAP, Node
from nccl_supervisor.supervisor.core.job.timeline import Timeline
from nccl_supervisor.supervisor.core.wording.verdicts import describe

_NEWS_EVERY_S = 2.0
_NOTED = {
    Incident.STRAGGLER: "training goes on",
    Incident.NODE: "it takes no part in the next attempt",
    Incident.MISMATCH: "it returned without an error and the job has finished, so its results may be wrong",
}
_BLOCKING_WAIT = (
    "blocking wait is set and takes precedence over async error handling: PyTorch runs no watchdog. "
    "Hangs are still named."
)


class Journal:
    def __init__(self, spec: JobSpec, now: float, unix_time: float) -> None:
        self.incidents: list[Incident] = []
        self.count = 0  # Of the incidents that this supervisor has opened, and of the recoveries from them.
        self.timeline = Timeline(now, unix_time)
        self._spec = spec
        self._acted_on: Incident | None = None  # Until its teardown is over.
        self._recovering: tuple[Incident, float] | None = None  # Until the job trains again, with its time.
        self._told_of_blocking_wait = False
        self._last_news = ("", now)

    def inherit(self, report: Report) -> None:
        """Take over the incidents that an earlier supervisor recorded, with as much of their evidence as is left."""
        if report.id != self._spec.id:
            return
        self.timeline.inherit(report)
        known = {incident.at: incident for incident in self.incidents}
        for incident in report.incidents:
            own = known.setdefault(incident.at, incident)
            if incident.HasField("recovery_s") and not own.HasField("recovery_s"):  # This node heard more of it.
                own.recovery_s, own.lost_s, own.outcome = incident.recovery_s, incident.lost_s, incident.outcome
                own.phases.CopyFrom(incident.phases)
            if not own.evidence.ranks and incident.evidence.ranks:
                own.evidence.CopyFrom(incident.evidence)
        self.incidents = sorted(known.values(), key=lambda incident: (incident.attempt, incident.at))
        reporting.make_room(self.incidents)

    def open(
        self,
        verdict: Verdict,
        action: Incident.Action.ValueType,
        watch: Watch,
        attempt: int,
        restarts: int,
        now: float,
    ) -> Notice:
        snapshot = watch.snapshot(now)
        unheard = [view for view in snapshot.alive if view.look is None and view.seen.heartbeat.seems_waiting]
        more = sum(not (view.lost or view.seen.silent) for view in unheard)
        words = describe(verdict, snapshot)
        incident = Incident(
            attempt=attempt,
            kind=verdict.kind,
            ranks=verdict.ranks,
            action=action,
            summary=words.summary,
            details=[*words.details, *([f"{more} more wait too, and were not asked where"] if more else [])],
            hint=words.hint,
            evidence=reporting.evidence(snapshot, verdict.ranks),
            outcome=self._plan_text(verdict, action, restarts),
            at=now + self.timeline.unix_offset,
        )
        self.incidents.append(incident)
        self.count += 1
        reporting.make_room(self.incidents)
        if action != Incident.NONE or verdict.in_teardown:
            self._acted_on, self._recovering = incident, (incident, now) if action == Incident.RESTART else None
            self.timeline.open_incident(incident, watch.onset(now), now)
        more_at = f"more: supervisor incidents {plain(shlex.quote(self._spec.name))}"
        notice = Notice(text=f"{incident_text(incident)}\n  {more_at}")
        culprit = snapshot.ranks[verdict.ranks[0]] if verdict.ranks else None
        if culprit and culprit.look and culprit.look.HasField("error") and self._acted_on is incident:
            notice.traceback, notice.traceback_rank = culprit.look.error.traceback, culprit.rank
        return notice

    def note_teardown(self, answers: list[Ready], ordered_at: float, now: float) -> None:
        if incident := self._acted_on:
            incident.aborted = sum(ready.aborted for ready in answers)
            incident.recorder_dumps = plain(next(filter(None, (ready.recorder_dumps for ready in answers)), ""))
            aborted_at = ordered_at + max((ready.abort_s for ready in answers), default=0.0)
            self.timeline.end_phase("abort_s", min(now, aborted_at))
            self.timeline.end_phase("kill_s", now)
            self._acted_on = None

    def note_restart(self, restarts: int, *, killed: int) -> None:
        if self._recovering and (incident := self._recovering[0]).outcome.startswith("restarting"):
            how, count = ("aborted", incident.aborted) if incident.aborted else ("killed", killed)
            ended = f"{how} {count_text(count, 'rank')} and " if count else ""
            incident.outcome = f"{ended}restarted ({restarts} of {self._spec.max_restarts})"

    def note_no_restart(self, reason: str) -> None:
        if self._recovering and (incident := self._recovering[0]).outcome.startswith("restarting"):
            incident.action, incident.outcome = Incident.FAIL, f"not restarted: {reason}"

    def remarks(self, attempt: int, ranks: ObservedRanks, now: float) -> list[str]:
        """What has become worth one line, now that the ranks have changed."""
        lines = []
        training = all(map(ranks.has_trained, ranks.seen))
        if training and self.timeline.note_training(now) and self._recovering:
            (incident, since), self._recovering = self._recovering, None
            self.count += 1
            incident.recovery_s = now - since
            incident.outcome += f"; training again after {seconds_text(now - since)}"
            lines.append(f"attempt {attempt}: {incident.outcome}")
        modes = (seen.heartbeat.error_handling for seen in ranks.seen.values())
        if not self._told_of_blocking_wait and "blocking wait" in modes:
            self._told_of_blocking_wait = True
            lines.append(_BLOCKING_WAIT)
        return lines

    def closing_remarks(self, ranks: ObservedRanks) -> list[str]:
        careless = [rank for rank, look in ranks.looks.items() if look.ending.left_groups_open]
        if not careless:
            return []
        cure = "Call it last, or use `with nccl_supervisor.process_group():`, so that pending collectives are flushed."
        return [f"{ranks_text(careless)} ended without destroy_process_group. {cure}"]

    def is_news(self, text: str, now: float, since: float) -> bool:
        """A count that keeps changing is told every few seconds, and a short wait not at all."""
        last_text, last_at = self._last_news
        if (text == last_text and last_at >= since) or now < max(last_at, since) + _NEWS_EVERY_S:
            return False
        self._last_news = text, now
        return True

    def _plan_text(self, verdict: Verdict, action: Incident.Action.ValueType, restarts: int) -> str:
        if action == Incident.RESTART:
            return f"restarting ({restarts} of {self._spec.max_restarts})"
        if verdict.in_teardown:
            returned = "every script had" if verdict.scripts_returned else "not every script is known to have"
            return f"ended the job without a restart; {returned} returned"
        if action == Incident.NONE:
            return _NOTED[verdict.kind]
        if self._spec.escorted:
            return "ended the workers; their launcher has no restart left"
        if self._spec.max_restarts:
            return f"no restart is left (--max-restarts={self._spec.max_restarts})"
        return "not restarted: --max-restarts is 0. Raise it if the script resumes from a checkpoint."


def change_of_members(attempt: int, before: list[Node], after: list[Node]) -> str:
    old, new = set(before), set(after)
    if not before or old == new:
        return ""
    came, went = [node for node in after if node not in old], [node for node in before if node not in new]
    text = f"attempt {attempt} runs on {count_text(len(after), 'node')}"
    text += f", now with {_names(came)}" if came else ""
    text += f", without {_names(went)}" if went else ""
    swapped = [node for node in went if node.strikes >= STRIKES_TO_SWAP and node.available]
    return text + (f", which was blamed for {swapped[0].strikes} hardware-like faults" if swapped == went != [] else "")


def _names(nodes: list[Node]) -> str:
    return plain(", ".join(node.name for node in nodes[:3])) + (f" and {len(nodes) - 3} more" if len(nodes) > 3 else "")
