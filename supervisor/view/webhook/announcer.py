"""Picks out of the reports what the webhook is told: each incident once, and a job's end."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Mapping

from nccl_supervisor.proto.text import count_text, plain, seconds_text
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report

_MAX_REMEMBERED_JOBS = 4096
_MAX_LISTED = 256
_MAX_DETAILS = 8
_MAX_LINE = 400
# In Slack, < opens a ping or a link, and a backtick could close our code block. Chats that copy its format also
# ping on a bare @name, which a zero-width space breaks.
_INERT = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "`": "'", "@": "@\u200b"})


class Announcer:
    def __init__(self, post: Callable[[Mapping[str, object]], None]) -> None:
        self._post = post
        self._started_at = time.monotonic()
        self._told_until: dict[str, float] = {}  # By job id, the time of the last incident that needs no post.

    def hear(self, report: Report) -> None:
        # An incident from before our own start is an earlier supervisor's, which has posted it.
        our_start = time.time() - (time.monotonic() - self._started_at)
        told_until = self._told_until.pop(report.id, our_start)
        news = [incident for incident in report.incidents if incident.at > told_until]
        self._told_until[report.id] = max((incident.at for incident in news), default=told_until)
        if len(self._told_until) > _MAX_REMEMBERED_JOBS:
            del self._told_until[next(iter(self._told_until))]
        for incident in news:
            self._post(_incident_message(report, incident))
        if report.HasField("exit_status"):
            self._post(_end_message(report))


def _incident_message(report: Report, incident: Incident) -> dict[str, object]:
    kind = Incident.Kind.Name(incident.kind).lower()
    blamed = set(incident.ranks[:_MAX_LISTED]) if incident.attempt == report.attempt else set()
    details = incident.details[:_MAX_DETAILS]
    hint = [f"hint: {incident.hint}"] if incident.hint else []
    lines = [f"job {report.job}: {incident.summary}", *details, *hint, incident.outcome]
    return {
        **_message("incident", report, f"{kind.capitalize()} in attempt {incident.attempt}", lines),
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
            "at": round(incident.at, 6),
        },
    }


def _end_message(report: Report) -> dict[str, object]:
    state = Report.State.Name(report.state).lower()
    lines = [f"job {report.job}: exit status {report.exit_status}"]
    if ": " in report.ending:  # It gives a reason.
        lines.append(report.ending)
    if report.incidents:
        lines.append(f"{count_text(len(report.incidents), 'incident')}, {seconds_text(report.lost_s)} lost")
        lines.append(f"the last: {report.incidents[-1].summary}")
    return _message("end", report, f"Job {state}", lines)


def _message(event: str, report: Report, title: str, lines: Iterable[str]) -> dict[str, object]:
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
        "attempt": report.attempt,
        "restarts": report.restarts,
        "max_restarts": report.max_restarts,
        "exit_status": report.exit_status if report.HasField("exit_status") else None,
        "training_s": round(report.training_s, 3),
        "lost_s": round(report.lost_s, 3),
    }


def _inert(line: str) -> str:
    line = plain(line)
    cut = f"{line[:_MAX_LINE]}..." if len(line) > _MAX_LINE else line
    # Slack makes a link of a bare address, even in a code block.
    return cut.translate(_INERT).replace("://", ":\u200b//").replace("www.", "www\u200b.")
