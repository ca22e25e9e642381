"""The page of a bundle: one file with no script and no link to anything outside it."""

from __future__ import annotations

import html
import shlex
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from nccl_supervisor.proto.text import kind_text, plain, ranges_text
from nccl_supervisor.proto.v1.node_record_pb2 import LogTail, NodeRecord
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.view.terminal import display, incident_view, log_view, status_view
from nccl_supervisor.supervisor.view.terminal.display import Line

_OPEN_INCIDENTS = 3
_STYLE = """
:root { color-scheme: light dark; font: 15px/1.45 system-ui, sans-serif; }
body { max-width: 76rem; margin: 2rem auto; padding: 0 1rem; }
h2 { margin-top: 2rem; border-bottom: 1px solid #8886; }
details { margin: .5rem 0; }
details details { margin-left: 1.2rem; }
summary { cursor: pointer; font-weight: 600; overflow-wrap: anywhere; }
pre { margin: .5rem 0; padding: .75rem; border-radius: 6px; background: #8881; font-size: 13px;
      white-space: pre-wrap; overflow-wrap: anywhere; }
.bold { font-weight: 700; } .dim { opacity: .7; }
.red { color: #d93b3b; } .green { color: #1f8f4a; } .yellow { color: #b07400; }
"""
_OUTCOME_STYLES = {"failed": "red", "warning": "yellow", "skipped": "dim"}


class Part(NamedTuple):
    """Some lines under a title that folds them away."""

    title: str
    lines: Sequence[Line]


def page(report: Report, *, running: bool, now: Sequence[Part], tails: Sequence[LogTail], made_at: float) -> str:
    """`now` shows where a running job's ranks are, and `tails` has the ends of its logs."""
    incidents = [_incident(number, each, len(report.incidents)) for number, each in enumerate(report.incidents, 1)]
    nodes = [record for record in report.nodes if record.command]
    sections = {
        "Incidents": incidents or [_pre([Line("There has been none.")])],
        "Where the ranks are now": [_folded(title, _pre(lines), is_open=True) for title, lines in now],
        "The last output": [_tail(tail, report.attempt) for tail in tails],
        "Nodes": [_folded(record.name, _pre(_node(record)), is_open=record is nodes[0]) for record in nodes]
        or [_pre([Line("No node has told its command line, versions or GPU health. An earlier release does not.")])],
    }
    title = _text(f"Job {report.job} ({report.id})")
    return "\n".join(
        [
            '<!doctype html><html lang="en"><meta charset="utf-8">',
            """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">""",
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{title}</title><style>{_STYLE}</style><h1>{title}</h1>",
            f'<p class="dim">Made by nccl-supervisor at {display.clock_text(made_at, zone=True)}. All times are in '
            "that zone, but for those in logs. The JSON beside this page has every field. Secrets read [redacted].</p>",
            _pre(status_view.lines(report, running=running)),
            *(f"<h2>{name}</h2>{''.join(blocks)}" for name, blocks in sections.items() if blocks),
            "</html>\n",
        ]
    )


def _incident(number: int, incident: Incident, count: int) -> str:
    blocks = [_pre(incident_view.lines(number, incident, full=False))]
    blocks += [_tail(tail, incident.attempt) for tail in incident.evidence.output]
    if incident.evidence.ranks:
        in_full = _pre(incident_view.evidence(incident, full=True))
        blocks.append(_folded("Every thread, frame and collective", in_full, is_open=False))
    title = f"#{number}  {display.clock_text(incident.at)}  {kind_text(incident)}: {incident.summary}"
    return _folded(title, "".join(blocks), is_open=number == count or count <= _OPEN_INCIDENTS)


def _tail(tail: LogTail, attempt: int) -> str:
    lines = [*map(Line, log_view.text_lines(tail.text))] or [Line("It is empty.", "dim")]
    return _folded(log_view.title(tail.file, attempt), _pre(lines), is_open=bool(tail.text))


def _node(record: NodeRecord) -> list[Line]:
    ranks = [rank for seat in record.seats[-1:] for rank in range(seat.first_rank, seat.first_rank + seat.ranks)]
    checks = [
        ([each.subject, each.outcome, each.text], _OUTCOME_STYLES.get(each.outcome, "")) for each in record.health
    ]
    health = display.table(("check", "result", "detail"), checks) if checks else [Line("NVML shows no GPU.")]
    parts = {
        "Command line": [Line(shlex.join(record.command))],
        "Last ranks": [Line(ranges_text(ranks) or "none")],
        "Versions": [Line(f"{each.name} {each.version}") for each in record.versions],
        f"GPU health at {display.clock_text(record.checked_at)}": health if record.checked_at else [],
    }
    return display.paragraphs([Line(name, "bold"), *display.indented(lines)] for name, lines in parts.items() if lines)


def _folded(title: str, body: str, *, is_open: bool) -> str:
    return f"<details{' open' * is_open}><summary>{_text(title)}</summary>{body}</details>"


def _pre(lines: Iterable[Line]) -> str:
    marked = (f'<span class="{style}">{_text(text)}</span>' if style else _text(text) for text, style in lines)
    return "<pre>" + "\n".join(marked) + "</pre>"


def _text(text: str) -> str:
    return html.escape(plain(text))
