"""One job at a glance. In this order: whether it trains, what broke and where, what that has cost, and its ranks."""

from __future__ import annotations

import shlex
import textwrap

from nccl_supervisor.proto.text import count_text, duration_text, kind_text, plain
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.view import cost, keeping
from nccl_supervisor.supervisor.view.summary import Condition, Summary, Tone, summarize
from nccl_supervisor.supervisor.view.terminal import display, ranks_view
from nccl_supervisor.supervisor.view.terminal.display import Line

_MAX_ROWS = 16
_MAX_WAITS = 3
_MAX_DETAILS = 3
_MAX_WRAPPED = 3
_LEAST_TABLE = 3  # A header, the first suspect, and the rest.
_STYLES = {Tone.GOOD: "bold green", Tone.NEUTRAL: "bold", Tone.WARN: "bold yellow", Tone.BAD: "bold red"}


def lines(report: Report, *, running: bool, width: int | None = None) -> list[Line]:
    summary = summarize(report, supervised=running)
    table = ranks_view.lines(report, summary.ranks.suspects, most_rows=_MAX_ROWS, width=width)
    return display.paragraphs([[line for _, line in _notes(report, summary)], table])


def fitted(report: Report, *, running: bool, width: int, height: int) -> list[Line]:
    """At most `height` lines. What matters least is left out first, and what matters most is wrapped, not cut."""
    summary = summarize(report, supervised=running)
    notes = _notes(report, summary)
    room = max(height - _LEAST_TABLE * bool(report.ranks), min(height, 4))
    kept: dict[int, list[Line]] = {}
    for index in sorted(range(len(notes)), key=lambda index: notes[index][0]):
        line = notes[index][1]
        if room > 0:
            most = min(room, _MAX_WRAPPED) if index else 1  # The first line ends in what is least urgent.
            parts = textwrap.wrap(
                plain(line.text), max(width, 20), subsequent_indent="    ", max_lines=most, placeholder=" ..."
            )
            kept[index] = [Line(part, line.style) for part in parts]
            room -= len(parts)
    top = [line for index in sorted(kept) for line in kept[index]]
    if height - len(top) > min(len(report.ranks), _LEAST_TABLE) + 1:
        top.append(Line())
    most_rows = min(height - len(top) - 1, _MAX_ROWS)
    return [*top, *ranks_view.lines(report, summary.ranks.suspects, most_rows=most_rows, width=width)][:height]


def heading(report: Report, summary: Summary) -> list[Line]:
    """Two lines: which job this is, and how it stands."""
    return [_job_line(report, summary), _condition_line(report, summary)]


def time_text(report: Report) -> str:
    """Such as "trained 97.2% of 3 h 5 min; lost 2 min 4 s to 2 incidents"."""
    if (share := cost.trained_share(report)) is None:
        return cost.lost_text(report)
    return f"trained {share:.1%} of {duration_text(report.updated_at - report.started_at)}; {cost.lost_text(report)}"


def _notes(report: Report, summary: Summary) -> list[tuple[int, Line]]:
    """The lines above the table, each with its turn to get room on a small screen."""
    notes = [(0, line) for line in heading(report, summary)]
    notes += [(5 if index else 1, Line(wait, "yellow")) for index, wait in enumerate(report.waits[:_MAX_WAITS])]
    if summary.live and report.state == Report.RUNNING and report.waits:
        notes.append((8, Line(f"  more: supervisor stacks {shlex.quote(report.job)}", "dim")))
    notes += [(2, Line(each.text, "yellow")) for each in report.unwatched_groups]
    if report.HasField("keeping"):
        notes.append((3, Line(keeping.line(report.keeping, live=summary.live))))
        if summary.live and (trouble := keeping.trouble_text(report.keeping)):
            notes.append((2, Line(trouble, "yellow")))
    if summary.live and report.HasField("backoff_until"):
        notes.append((1, Line(f"the back-off ends at {display.clock_text(report.backoff_until)}", "yellow")))
    if summary.live and report.HasField("renewal_in_s"):
        notes.append((7, Line(f"restarts are renewed after {duration_text(report.renewal_in_s)} more of health")))
    if summary.held_s:
        notes.append((3, Line(f"on hold for {duration_text(summary.held_s)} more", "yellow")))
    if last := summary.incident:
        when = display.clock_text(last.at, date=report.updated_at - last.at > 12 * 3600)
        notes.append((2, Line(f"last incident, {when}: attempt {last.attempt}: {kind_text(last)}: {last.summary}")))
        notes += [(6, Line(f"  {detail}")) for detail in last.details[:_MAX_DETAILS]]
        notes.append((4, Line(f"  {last.outcome}")))
        notes.append((8, Line(f"  more: supervisor incidents {shlex.quote(report.job)}", "dim")))
    notes.append((3, Line(time_text(report))))
    if summary.spares:
        notes.append((7, Line(f"{count_text(len(summary.spares), 'spare')}: {', '.join(summary.spares[:8])}")))
    return notes


def _job_line(report: Report, summary: Summary) -> Line:
    state = Report.State.Name(report.state).lower()
    left = count_text(report.max_restarts - report.restarts, "restart")
    parts = [
        f"job {report.job}: {'last seen ' * (summary.condition == Condition.UNKNOWN)}{state}",
        f"attempt {report.attempt}",
        "restarts are its launcher's" if report.escorted and not report.reruns_command else f"{left} left",
        f"started {display.clock_text(report.started_at)}",
    ]
    if report.error_handling:
        parts.append(f"NCCL error handling: {report.error_handling}")
    return Line(", ".join(parts), "bold")


def _condition_line(report: Report, summary: Summary) -> Line:
    """The answer to "is it training?", in words that do not need their colour."""
    text = summary.words.upper() + summary.qualifier
    if summary.training_for_s is not None:
        text += f" for {duration_text(summary.training_for_s)}"
    when = f" at {display.clock_text(report.updated_at)}" if report.updated_at else ""
    if summary.ended:
        text += when
    if summary.exit_status is not None:
        text += f", with exit status {summary.exit_status}"
    if summary.reason:
        text += f": {summary.reason}"
    if summary.condition == Condition.UNKNOWN:
        text += f". This is how it stood{when}"
    return Line(text, _STYLES[summary.tone])
