"""One job at a glance. In this order: whether it trains, what broke and where, what that has cost, and its ranks."""

from __future__ import annotations

import shlex
import textwrap

from nccl_supervisor.proto.text import count_text, duration_text, kind_text, plain
from nccl_supervisor.proto.v1.report_pb2 import RankStatus, Report
from nccl_supervisor.supervisor.view.terminal import display, ranks_view
from nccl_supervisor.supervisor.view.terminal.display import Line

_MAX_ROWS = 16
_MAX_WAITS = 3
_MAX_DETAILS = 3
_MAX_WRAPPED = 3
_LEAST_TABLE = 3  # A header, the first suspect, and the rest.
_BETWEEN_ATTEMPTS = {
    Report.WAITING: "the next attempt has not started",
    Report.STARTING: "its workers are starting",
    Report.STOPPING: "its workers are being ended",
}


def lines(report: Report, *, running: bool, width: int | None = None) -> list[Line]:
    notes = [line for _, line in _notes(report, running=running)]
    return display.paragraphs([notes, ranks_view.lines(report, most_rows=_MAX_ROWS, width=width)])


def fitted(report: Report, *, running: bool, width: int, height: int) -> list[Line]:
    """At most `height` lines. What matters least is left out first, and what matters most is wrapped, not cut."""
    notes = _notes(report, running=running)
    room = max(height - _LEAST_TABLE * bool(report.ranks), min(height, 4))
    kept: dict[int, list[Line]] = {}
    for index in sorted(range(len(notes)), key=lambda index: notes[index][0]):
        line = notes[index][1]
        if room > 0:
            most = min(room, _MAX_WRAPPED) if index else 1  # The headline ends in what is least urgent.
            parts = textwrap.wrap(
                plain(line.text), max(width, 20), subsequent_indent="    ", max_lines=most, placeholder=" ..."
            )
            kept[index] = [Line(part, line.style) for part in parts]
            room -= len(parts)
    top = [line for index in sorted(kept) for line in kept[index]]
    if height - len(top) > min(len(report.ranks), _LEAST_TABLE) + 1:
        top.append(Line())
    return [*top, *ranks_view.lines(report, most_rows=min(height - len(top) - 1, _MAX_ROWS), width=width)][:height]


def time_text(report: Report) -> str:
    """Such as "trained 97.2% of 3 h 5 min; lost 2 min 4 s to 2 incidents"."""
    incidents = count_text(len(report.incidents), "incident")
    lost = f"lost {duration_text(report.lost_s)} to {incidents}" if report.incidents else "no incidents"
    age_s = report.updated_at - report.started_at
    return f"trained {min(report.training_s / age_s, 1):.1%} of {duration_text(age_s)}; {lost}" if age_s > 0 else lost


def _notes(report: Report, *, running: bool) -> list[tuple[int, Line]]:
    """The lines above the table, each with its turn to get room on a small screen."""
    notes = [(0, display.headline(report, running=running)), (0, _condition(report, running=running))]
    notes += [(5 if index else 1, Line(wait, "yellow")) for index, wait in enumerate(report.waits[:_MAX_WAITS])]
    if running and report.state == Report.RUNNING and report.waits:
        notes.append((8, Line(f"  more: supervisor stacks {shlex.quote(report.job)}", "dim")))
    notes += [(2, Line(each.text, "yellow")) for each in report.unwatched_groups]
    if report.held_s:
        notes.append((3, Line(f"on hold for {duration_text(report.held_s)} more", "yellow")))
    if report.incidents:
        last = report.incidents[-1]
        when = display.clock_text(last.at, date=report.updated_at - last.at > 12 * 3600)
        notes.append((2, Line(f"last incident, {when}: attempt {last.attempt}: {kind_text(last)}: {last.summary}")))
        notes += [(6, Line(f"  {detail}")) for detail in last.details[:_MAX_DETAILS]]
        notes.append((4, Line(f"  {last.outcome}")))
        notes.append((8, Line(f"  more: supervisor incidents {shlex.quote(report.job)}", "dim")))
    notes.append((3, Line(time_text(report))))
    if report.spares:
        notes.append((7, Line(f"{count_text(len(report.spares), 'spare')}: {', '.join(report.spares[:8])}")))
    return notes


def _condition(report: Report, *, running: bool) -> Line:
    """The answer to "is it training?", in words that do not need their colour."""
    when = f" at {display.clock_text(report.updated_at)}" if report.updated_at else ""
    if report.HasField("exit_status"):
        style = {Report.SUCCEEDED: "bold green", Report.FAILED: "bold red"}.get(report.state, "bold")
        reason = "".join(report.ending.partition(": ")[1:])
        return Line(f"{Report.State.Name(report.state)}{when}, with exit status {report.exit_status}{reason}", style)
    if not running:
        return Line(f"UNKNOWN: no supervisor answers for it. This is how it stood{when}", "bold red")
    if report.state in _BETWEEN_ATTEMPTS:
        return Line(f"NOT TRAINING: {_BETWEEN_ATTEMPTS[report.state]}", "bold yellow")
    states, census = {each.state for each in report.ranks}, ranks_view.census_text(report.ranks)
    span = report.attempts[-1] if report.attempts else None
    if states.intersection(ranks_view.BROKEN):
        return Line(f"IN TROUBLE: {census}", "bold red")
    if RankStatus.WAITING in states:
        waited = f" for {duration_text(report.longest_wait_s)}" if report.longest_wait_s else ""
        return Line(f"WAITING{waited}: {census}", "bold yellow")
    if states == {RankStatus.UNWATCHED}:
        return Line(f"UNWATCHED, so only exits count: {census}", "bold")
    if report.unwatched_groups:
        return Line(f"PARTLY UNWATCHED, so a hang may go unseen: {census}", "bold yellow")
    if span is None or not span.HasField("training_at"):
        return Line(f"NOT TRAINING YET, before its first collective: {census}", "bold yellow")
    if not any(each.collectives_per_s for each in report.ranks):
        return Line(f"QUIET, with no collective lately: {census}", "bold")
    again = " again" if report.attempt else ""
    return Line(f"TRAINING{again} for {duration_text(report.updated_at - span.training_at)}: {census}", "bold green")
