"""Where a job's time has gone: the spans of its attempts, and the phases of each recovery."""

from __future__ import annotations

from dataclasses import dataclass

from nccl_supervisor.proto.v1.report_pb2 import AttemptSpan, Incident, Report

MAX_SPANS = 1000


@dataclass(frozen=True)
class Onset:
    began_at: float
    detected_at: float  # When the gathering of evidence began.


class Timeline:
    def __init__(self, now: float, unix_time: float) -> None:
        self.started_at = unix_time
        self.unix_offset = unix_time - now
        self._spans: list[AttemptSpan] = []
        self._dropped_training_s = 0.0  # Of the spans that there was no room for.
        self._ended_at: float | None = None
        self._incident: Incident | None = None  # The one being recovered from.
        self._began_at = self._phase_since = now

    def inherit(self, report: Report) -> None:
        self.started_at = min(self.started_at, report.started_at)
        known = {span.attempt: span for span in self._spans}
        for span in report.attempts:
            known.setdefault(span.attempt, AttemptSpan()).MergeFrom(span)
        self._spans = [known[attempt] for attempt in sorted(known)]
        for span, following in zip(self._spans, self._spans[1:], strict=False):
            span.ended_at = span.ended_at or following.started_at

    def begin_attempt(self, attempt: int, now: float) -> None:
        if not self._spans or self._spans[-1].attempt < attempt:
            self.end_attempt(now)
            self._spans.append(AttemptSpan(attempt=attempt, started_at=now + self.unix_offset))
        while len(self._spans) > MAX_SPANS:
            self._dropped_training_s += _training_s(self._spans.pop(0), 0.0)

    def note_training(self, now: float) -> bool:
        """True the first time in an attempt."""
        span = self._spans[-1]
        if span.HasField("training_at"):
            return False
        span.training_at = now + self.unix_offset
        self.end_phase("first_collective_s", now)
        self._close_incident(now)
        return True

    def end_attempt(self, at: float) -> None:
        if self._spans and not (span := self._spans[-1]).HasField("ended_at"):
            span.ended_at = max(at + self.unix_offset, span.training_at, span.started_at)

    def open_incident(self, incident: Incident, onset: Onset, now: float) -> None:
        self.end_attempt(onset.began_at)
        began_at = min(max(onset.began_at, self._spans[-1].ended_at - self.unix_offset), onset.detected_at)
        self._close_incident(began_at)
        self._incident, self._began_at, self._phase_since = incident, began_at, began_at
        self.end_phase("detect_s", onset.detected_at)
        self.end_phase("collect_s", now)

    def end_phase(self, name: str, at: float) -> None:
        """`name` is a field of Phases. Only its first end counts."""
        if self._incident and name not in (field.name for field, _ in self._incident.phases.ListFields()):
            setattr(self._incident.phases, name, max(at - self._phase_since, 0.0))
            self._phase_since = max(at, self._phase_since)

    def end_job(self, now: float) -> None:
        self.end_attempt(now)
        self._close_incident(now)
        self._ended_at = now

    def add_to(self, report: Report, incidents: list[Incident], now: float) -> None:
        if self._incident:
            self._incident.lost_s = now - self._began_at
        report.started_at = self.started_at
        report.updated_at = (now if self._ended_at is None else self._ended_at) + self.unix_offset
        report.attempts.extend(self._spans)
        report.incidents.extend(incidents)
        report.training_s = self._dropped_training_s + sum(_training_s(span, report.updated_at) for span in self._spans)
        report.lost_s = sum(incident.lost_s for incident in incidents)

    def _close_incident(self, at: float) -> None:
        if self._incident:
            self._incident.lost_s, self._incident = at - self._began_at, None


def _training_s(span: AttemptSpan, until: float) -> float:
    return max((span.ended_at or until) - span.training_at, 0.0) if span.HasField("training_at") else 0.0
