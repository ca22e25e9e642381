"""The few words that say whether a job is training."""

from __future__ import annotations

from typing import Literal, NamedTuple

from nccl_supervisor.proto.text import count_text, seconds_text
from nccl_supervisor.proto.v1.report_pb2 import Incident, RankStatus, Report
from nccl_supervisor.supervisor.view.web.board import Entry


class Headline(NamedTuple):
    tone: Literal["good", "warn", "bad", "quiet"]
    words: str


_ENDS = {
    Report.SUCCEEDED: Headline("good", "Succeeded"),
    Report.FAILED: Headline("bad", "Failed"),
    Report.STOPPED: Headline("quiet", "Stopped"),
}


def last_fault(report: Report) -> Incident | None:
    """The newest incident that was acted on."""
    return next((each for each in reversed(report.incidents) if each.action != Incident.NONE), None)


def headline(job: Entry) -> Headline:
    report, counts, fault = job.report, job.census.counts, last_fault(job.report)
    if report.state in _ENDS:
        return _ENDS[report.state]
    if report.state in (Report.STOPPING, Report.WAITING):
        if fault and fault.attempt == report.attempt:
            return Headline("bad", "Not training: restarting" if fault.action == Incident.RESTART else "Failing")
        return (
            Headline("quiet", "Stopping") if report.state == Report.STOPPING else Headline("warn", "Waiting to start")
        )
    if lost := counts[RankStatus.UNREACHABLE]:
        return Headline("bad", f"Out of touch with {count_text(lost, 'rank')}")
    if report.longest_wait_s:
        return Headline("warn", f"Held up for {seconds_text(report.longest_wait_s)}")
    if report.unwatched_groups:
        return Headline("warn", "Running, partly unwatched")
    if job.training:
        return Headline("good", "Training again" if fault else "Training")
    if report.state == Report.RUNNING and counts[RankStatus.UNWATCHED] == len(report.ranks):
        return Headline("quiet", "Running, unwatched")
    return Headline("warn", "Restarted, not training yet") if fault else Headline("quiet", "Starting")
