"""Where a job's time has gone: the spans of its attempts, and the phases of each recovery."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from dataclasses import dataclass

from nccl_supervisor.proto.v1.report_pb2 import AttemptSpan, Incident, Report

MAX_SPANS = 1000


@dataclass(frozen=True)
class Onset:
    """The two moments of a fault that come before its verdict."""

    began_at: float
    detected_at: float  # When the gathering of evidence began.


@dataclass
class _Standstill:
    """The latest stretch of an attempt that went to a stall or a debugger, as far as it has been counted."""

    since: float
    until: float
    incident: Incident | None = None


class Timeline:
    """The attempts' spans in Unix time, and the incident whose lost time is still growing."""

    def __init__(self, now: float, unix_time: float) -> None:
        self.started_at = unix_time
        self.unix_offset = unix_time - now
        self.incident: Incident | None = None  # From its verdict until the job trains again, or ends.
        self.all_lost_at: float | None = None  # Set while no member of a running attempt can be reached.
        self._spans: list[AttemptSpan] = []
        self._dropped_training_s = 0.0  # Of the spans that there was no room for.
        self._ended_at: float | None = None
        self._began_at = self._phase_since = now
        self._standstill = _Standstill(now, now)  # What came before is an earlier supervisor's to count.

    def attempt_age_s(self, now: float) -> float:
        return now + self.unix_offset - self._spans[-1].started_at

    def trained_s(self, now: float) -> float | None:
        """Since every rank of this attempt had been through a collective."""
        span = self._spans[-1]
        return now + self.unix_offset - span.training_at if span.HasField("training_at") else None

    @property
    def has_ever_trained(self) -> bool:
        return any(span.HasField("training_at") for span in self._spans)

    def inherit(self, report: Report) -> None:
        """Adds what an earlier supervisor recorded, and changes nothing that we know."""
        self.started_at = min(self.started_at, report.started_at)
        in_all_spans_s = report.training_s and report.training_s + _repeated_s(report.incidents)
        self._dropped_training_s = max(
            self._dropped_training_s, in_all_spans_s - _training_s(report.attempts, report.updated_at)
        )
        known = {span.attempt: AttemptSpan.FromString(span.SerializeToString()) for span in report.attempts}
        for span in self._spans:
            known.setdefault(span.attempt, AttemptSpan()).MergeFrom(span)
        self._spans = [known[attempt] for attempt in sorted(known)][-MAX_SPANS:]
        for span, following in zip(self._spans, self._spans[1:], strict=False):
            span.ended_at = span.ended_at or following.started_at

    def resume(self, last: Incident | None) -> None:
        """Carries on with an earlier supervisor's last incident, unless the job has trained since."""
        self.incident = self._ended_at = None
        if last and not any(span.attempt > last.attempt and span.HasField("training_at") for span in self._spans):
            self.incident = last
            self._began_at = last.at - self.unix_offset - last.phases.detect_s - last.phases.collect_s
            self._phase_since = self._began_at + sum(seconds for _, seconds in last.phases.ListFields())

    def begin_attempt(self, attempt: int, now: float) -> None:
        if not self._spans or self._spans[-1].attempt < attempt:
            self.end_attempt(now)
            self._spans.append(AttemptSpan(attempt=attempt, started_at=now + self.unix_offset))
        self._dropped_training_s += _training_s(self._spans[:-MAX_SPANS], 0.0)
        del self._spans[:-MAX_SPANS]

    def note_training(self, now: float) -> bool:
        """True the first time in an attempt."""
        span = self._spans[-1]
        if span.HasField("training_at"):
            return False
        span.training_at = now + self.unix_offset
        self.end_phase("first_collective_s", now)
        self._close_incident(now)
        return True

    def note_gpus(self, count: int) -> None:
        self._spans[-1].gpus = max(self._spans[-1].gpus, count)

    def trained_since(self, saved_at: float | None) -> float:
        """How long the attempt that has just ended trained after that moment, or in all."""
        span = self._spans[-1]
        since = span.training_at if saved_at is None else max(span.training_at, saved_at + self.unix_offset)
        return max(min(span.ended_at - since, _training_s([span], 0.0)), 0.0)

    def stall_since(self, at: float) -> Incident | None:
        """The incident of a stall that was still going on at that moment."""
        return self._standstill.incident if at < self._standstill.until else None

    def note_standstill(self, since: float, now: float, incident: Incident | None = None) -> None:
        """The attempt has not trained in this time. It may overlap with that of the last call."""
        if since > self._standstill.until or incident is not self._standstill.incident:
            since = max(since, self._standstill.until)
            self._standstill = _Standstill(since, since, incident)
        self._count_standstill(now)

    def end_attempt(self, at: float) -> None:
        at, self.all_lost_at = at if self.all_lost_at is None else min(at, self.all_lost_at), None
        if self._spans and not (span := self._spans[-1]).HasField("ended_at"):
            if at < self._standstill.until:  # The rest of it belongs to the fault.
                self._count_standstill(max(at, self._standstill.since))
            span.ended_at = max(at + self.unix_offset, span.training_at, span.started_at)

    def reopen_attempt(self) -> None:
        """It had been given up for lost."""
        self._spans[-1].ClearField("ended_at")

    def open_incident(self, incident: Incident, onset: Onset, now: float) -> None:
        self.end_attempt(onset.began_at)
        began_at = min(max(onset.began_at, self._spans[-1].ended_at - self.unix_offset), onset.detected_at)
        self._close_incident(began_at)
        self.incident, self._began_at, self._phase_since = incident, began_at, began_at
        self.end_phase("detect_s", onset.detected_at)
        self.end_phase("collect_s", now)

    def end_phase(self, name: str, at: float) -> None:
        """`name` is a field of Phases. Only its first end counts."""
        if self.incident and name not in (field.name for field, _ in self.incident.phases.ListFields()):
            setattr(self.incident.phases, name, max(at - self._phase_since, 0.0))
            self._phase_since = max(at, self._phase_since)

    def end_job(self, now: float) -> None:
        self.end_attempt(now)
        self._close_incident(now)
        self._ended_at = now

    def add_to(self, report: Report, incidents: list[Incident], now: float) -> None:
        if self.incident:
            self.incident.lost_s = now - self._began_at + self.incident.resumption.repeated_s
        unseen_s = 0.0 if self.all_lost_at is None else now - self.all_lost_at
        report.started_at = self.started_at
        report.updated_at = (now if self._ended_at is None else self._ended_at) + self.unix_offset
        report.attempts.extend(self._spans)
        report.incidents.extend(incidents)
        in_all_spans_s = self._dropped_training_s + _training_s(self._spans, report.updated_at - unseen_s)
        report.training_s = max(in_all_spans_s - _repeated_s(incidents), 0.0)
        report.lost_s = sum(incident.lost_s for incident in incidents) + (0.0 if self.incident else unseen_s)
        report.probably_repeated_s = sum(incident.probably_repeated_s for incident in incidents)
        _add_gpu_hours(report)

    def _count_standstill(self, until: float) -> None:
        stood, span = self._standstill, self._spans[-1]
        seconds, stood.until = until - stood.until, until
        if span.HasField("training_at"):
            span.stood_s = max(span.stood_s + seconds, 0.0)
        if stood.incident and not self.incident:  # Until the job trains again, the last fault has all the time.
            stood.incident.lost_s = max(stood.incident.lost_s + seconds, 0.0)

    def _close_incident(self, at: float) -> None:
        if self.incident:
            self.incident.lost_s, self.incident = at - self._began_at + self.incident.resumption.repeated_s, None


def _add_gpu_hours(report: Report) -> None:
    """An attempt's GPUs count until the next begins. Those of the first span count for all the time before it."""
    gpus = {span.attempt: span.gpus for span in report.attempts}
    if not any(gpus.values()):
        return
    starts = [report.started_at, *(span.started_at for span in report.attempts[1:]), report.updated_at]
    lengths_s = (max(end - start, 0.0) for start, end in itertools.pairwise(starts))
    report.gpu_hours = sum(span.gpus * seconds for span, seconds in zip(report.attempts, lengths_s, strict=True)) / 3600
    for incident in report.incidents:
        count = gpus.get(incident.attempt, report.attempts[0].gpus)
        incident.lost_gpu_hours = count * (incident.lost_s + incident.probably_repeated_s) / 3600
    report.lost_gpu_hours = sum(incident.lost_gpu_hours for incident in report.incidents)


def _repeated_s(incidents: Iterable[Incident]) -> float:
    return sum(incident.resumption.repeated_s for incident in incidents)


def _training_s(spans: Iterable[AttemptSpan], until: float) -> float:
    trained = (span for span in spans if span.HasField("training_at"))
    return sum(max((span.ended_at or until) - span.training_at - span.stood_s, 0.0) for span in trained)
