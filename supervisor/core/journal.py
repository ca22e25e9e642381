"""A job's incidents, and the few lines that the log says about them."""

from __future__ import annotations

import shlex

from nccl_supervisor.proto.text import count_text, incident_text, plain, ranks_text, seconds_text
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec, Notice
from nccl_supervisor.supervisor.core import reporting
from nccl_supervisor.supervisor.core.snapshot import Snapshot
from nccl_supervisor.supervisor.core.verdict import Verdict
from nccl_supervisor.supervisor.core.watch import Watch


class Journal:
    def __init__(self, spec: JobSpec) -> None:
        self.incidents: list[Incident] = []
        self._spec = spec
        self._recovering: tuple[Incident, float] | None = None  # Until the job trains again, with its time.
        self._said: set[str] = set()

    def open(
        self,
        attempt: int,
        verdict: Verdict,
        action: Incident.Action.ValueType,
        snapshot: Snapshot,
        now: float,
        at: float,
    ) -> Notice:
        incident = Incident(
            attempt=attempt,
            kind=verdict.kind,
            ranks=verdict.ranks,
            action=action,
            summary=verdict.summary,
            details=verdict.details,
            hint=verdict.hint,
            evidence=reporting.evidence(snapshot, verdict.ranks),
            outcome=self._plan(attempt, verdict, action),
            at=at,
        )
        self.incidents.append(incident)
        reporting.make_room(self.incidents)
        if verdict.kind != Incident.STRAGGLER:
            self._recovering = (incident, now) if action == Incident.RESTART else None
        notice = Notice(
            text=f"{incident_text(incident)}\n  more: supervisor incidents {plain(shlex.quote(self._spec.name))}"
        )
        culprit = snapshot.ranks[verdict.ranks[0]] if verdict.ranks else None
        if culprit and culprit.look and culprit.look.HasField("error"):
            notice.traceback, notice.traceback_rank = culprit.look.error.traceback, culprit.rank
        return notice

    def note_teardown(self, *, aborted: int) -> None:
        if aborted and self.incidents:
            self.incidents[-1].aborted = aborted

    def note_restart(self, *, killed: int) -> None:
        if self._recovering:
            incident = self._recovering[0]
            aborted = incident.aborted
            ended = f"aborted {count_text(aborted, 'rank')}" if aborted else f"killed {count_text(killed, 'rank')}"
            restarted = f"restarted ({incident.attempt + 1} of {self._spec.max_restarts})"
            incident.outcome = f"{ended} and {restarted}" if aborted or killed else restarted

    def note_no_restart(self, reason: str) -> None:
        if self._recovering:
            incident, self._recovering = self._recovering[0], None
            if incident.outcome.startswith("restarting"):
                incident.action, incident.outcome = Incident.FAIL, f"not restarted: {reason}"

    def remarks(self, attempt: int, watch: Watch, now: float) -> list[str]:
        """What has become worth one line, now that the ranks have changed."""
        lines = []
        beats = [seen.heartbeat for seen in watch.seen.values()]
        if self._recovering and all(beat.collectives for beat in beats):
            (incident, since), self._recovering = self._recovering, None
            incident.recovery_s = now - since
            incident.outcome += f"; training again after {seconds_text(now - since)}"
            lines.append(f"attempt {attempt}: {incident.outcome}")
        if any(beat.error_handling == "blocking wait" for beat in beats):
            lines += self._once(
                "blocking wait",
                "blocking wait is set and takes precedence over async error handling: PyTorch runs no watchdog. "
                "Hangs are still named.",
            )
        return lines

    def closing_remarks(self, watch: Watch) -> list[str]:
        careless = [rank for rank, look in watch.looks.items() if look.ending.left_groups_open]
        if not careless:
            return []
        cure = "Call it last, or use `with nccl_supervisor.process_group():`, so that pending collectives are flushed."
        return [f"{ranks_text(careless)} ended without destroy_process_group. {cure}"]

    def _once(self, key: str, line: str) -> list[str]:
        said, self._said = key in self._said, self._said | {key}
        return [] if said else [line]

    def _plan(self, attempt: int, verdict: Verdict, action: Incident.Action.ValueType) -> str:
        if action == Incident.RESTART:
            return f"restarting ({attempt + 1} of {self._spec.max_restarts})"
        if verdict.kind == Incident.STRAGGLER:
            return "training goes on"
        if verdict.in_teardown:
            returned = "every script had returned" if verdict.scripts_returned else "not every script had returned"
            return f"ended the job without a restart; {returned}"
        if self._spec.max_restarts:
            return f"no restart is left (--max-restarts={self._spec.max_restarts})"
        return "not restarted: --max-restarts is 0. Raise it if the script resumes from a checkpoint."
