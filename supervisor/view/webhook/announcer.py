"""Picks out of the reports what the webhook is told: each incident once, a job's end, and an end taken back."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.view import cost
from nccl_supervisor.supervisor.view.summary import Summary, summarize

_MAX_REMEMBERED_JOBS = 4096
_MAX_LISTED = 256
_MAX_DETAILS = 8
_MAX_LINE = 400
# In Slack, < opens a ping or a link, and a backtick could close our code block. Chats that copy its format also
# ping on a bare @name, which a zero-width space breaks.
_INERT = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'", "@": "@\u200b"})


class _Told(NamedTuple):
    """What the webhook knows of one job."""

    until: float  # The time of the last incident that needs no post.
    ended: bool = False


class Announcer:
    """Remembers, for each job, what has been posted."""

    def __init__(self, post: Callable[[Mapping[str, object]], None]) -> None:
        self._post = post
        self._started_at = time.monotonic()
        self._told: dict[str, _Told] = {}  # By job id.

    def hear(self, report: Report) -> None:
        # An incident from before our own start is an earlier supervisor's, which has posted it.
        our_start = time.time() - (time.monotonic() - self._started_at)
        told, ended = self._told.pop(report.id, _Told(our_start)), report.HasField("exit_status")
        news = [incident for incident in report.incidents if incident.at > told.until]
        self._told[report.id] = _Told(max((incident.at for incident in news), default=told.until), ended)
        if len(self._told) > _MAX_REMEMBERED_JOBS:
            del self._told[next(iter(self._told))]
        if not news and ended == told.ended:
            return
        summary = summarize(report)
        if told.ended and not ended:
            self._post(_resume_message(report, summary))
        for incident in news:
            self._post(_incident_message(report, summary, incident))
        if ended and not told.ended:
            self._post(_end_message(report, summary))


def _incident_message(report: Report, summary: Summary, incident: Incident) -> dict[str, object]:
    kind = Incident.Kind.Name(incident.kind).lower()
    blamed = set(incident.ranks[:_MAX_LISTED]) if incident.attempt == report.attempt else set()
    details = incident.details[:_MAX_DETAILS]
    hint = [f"hint: {incident.hint}"] if incident.hint else []
    lines = [f"job {report.job}: {incident.summary}", *details, *hint, incident.outcome]
    return {
        **_message("incident", report, summary, f"{kind.capitalize()} in attempt {incident.attempt}", lines),
        "incident": {
            "attempt": incident.attempt,
            "kind": kind,
            "ranks": incident.ranks[:_MAX_LISTED],
            "nodes": list(dict.fromkeys(rank.node for rank in report.ranks if rank.rank in blamed)),
            "action": Incident.Action.Name(incident.action).lower(),
            "summary": incident.summary,
            "details": details,
            "hint": incident.hint,
            "outcome": incident.outcome,
            "result": Incident.Result.Name(incident.result).lower(),
            "repeats": incident.repeats,
            "at": round(incident.at, 6),
        },
    }


def _resume_message(report: Report, summary: Summary) -> dict[str, object]:
    lines = [f"job {report.job}: a node has returned, so the job has not ended after all"]
    return _message("resume", report, summary, "Job resumed", lines)


def _end_message(report: Report, summary: Summary) -> dict[str, object]:
    lines = [f"job {report.job}: exit status {'unknown' if summary.exit_status is None else summary.exit_status}"]
    if summary.reason:
        lines.append(summary.reason)
    if summary.incident:
        lines.append(cost.lost_text(report))
        lines.append(f"the last: {summary.incident.summary}")
    return _message("end", report, summary, f"Job {summary.words.lower()}", lines)


def _message(event: str, report: Report, summary: Summary, title: str, lines: Iterable[str]) -> dict[str, object]:
    """The title holds only our own words. Whatever a user or a worker has written goes in the code block."""
    block = "\n".join(_inert(line) for line in lines)
    return {
        "text": f"*{title}*\n```\n{block}\n```",
        "unfurl_links": False,
        "unfurl_media": False,
        "version": 1,
        "event": event,
        "job": report.job,
        "id": report.id,
        "state": Report.State.Name(report.state).lower(),
        "condition": summary.condition.value,
        "training": summary.training,
        "reason": summary.reason,
        "ending_cause": summary.cause,
        "attempt": report.attempt,
        "restarts": report.restarts,
        "max_restarts": report.max_restarts,
        "exit_status": report.exit_status if report.HasField("exit_status") else None,
        "training_s": round(report.training_s, 3),
        "lost_s": round(report.lost_s, 3),
        "probably_repeated_s": round(report.probably_repeated_s, 3),
        "gpu_hours": round(report.gpu_hours, 6),
        "lost_gpu_hours": round(report.lost_gpu_hours, 6),
    }


def _inert(line: str) -> str:
    line = plain(line)
    cut = f"{line[:_MAX_LINE]}..." if len(line) > _MAX_LINE else line
    # Slack makes a link of a bare address, even in a code block.
    return cut.translate(_INERT).replace("://", ":\u200b//").replace("www.", "www\u200b.")
