"""`supervisor incidents`."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import click

from nccl_supervisor.proto.text import count_text, duration_text, kind_text, ranges_text
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.cli.client.as_json import as_json, dumps
from nccl_supervisor.supervisor.cli.client.client import Client
from nccl_supervisor.supervisor.cli.commands import completion
from nccl_supervisor.supervisor.cli.flags import trust
from nccl_supervisor.supervisor.view.summary import summarize
from nccl_supervisor.supervisor.view.terminal import display, incident_view, status_view
from nccl_supervisor.supervisor.view.terminal.display import Line

_ALL_UP_TO = 3
_MAX_LISTED = 12
_MAX_REPEATS = 5


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("job", default="", shell_complete=completion.known_jobs)
@click.option("--show", "number", type=click.IntRange(1), metavar="N", help="Show only incident N, counted from 1.")
@click.option("--all", "every", is_flag=True, help="Show every incident with its evidence, however many there are.")
@click.option("--full", is_flag=True, help="Show every thread, frame, traceback and collective of the evidence.")
@click.option("--json", "in_json", is_flag=True, help='Print {"jobs": [REPORT, ...]}, with all the evidence.')
def incidents(job: str, number: int | None, every: bool, full: bool, in_json: bool, **flags: Any) -> None:
    """Show what went wrong in a job, with the evidence.

    With no name: the jobs that are running, or else the last one. Of more than three incidents, it shows a list and
    the last one.

    \b
    Example:
      supervisor incidents llama-ft --show 2
    """
    if number and (every or in_json):
        raise click.UsageError(f"--show picks one incident, and {'--all' if every else '--json'} prints all. Drop one.")
    client = Client(flags)
    reports = client.running(job)
    running = bool(reports)
    if not running and (past := client.past(job)):
        reports = [past]
    if job and not reports:
        raise client.unknown_job(job)
    if in_json:
        click.echo(dumps({"jobs": [as_json(report) for report in reports]}))
    elif not reports:
        click.echo(f"No job has run {client.where}. {client.how_to_start}")
    elif number and number > (most := max(len(report.incidents) for report in reports)):
        raise click.UsageError(f"--show={number}: the job has had {count_text(most, 'incident')}.")
    else:
        views = (lines(report, running=running, number=number, every=every, full=full) for report in reports)
        display.show(display.paragraphs(views))


def lines(
    report: Report, *, running: bool, number: int | None = None, every: bool = False, full: bool = False
) -> list[Line]:
    heading = status_view.heading(report, summarize(report, supervised=running))
    blocks = [[*heading, Line(status_view.time_text(report))]]
    numbered = list(enumerate(report.incidents, 1))
    if number:
        numbered = numbered[number - 1 : number]
    elif len(numbered) > _ALL_UP_TO and not every:
        blocks += [_repeats(numbered), _list(numbered)]
        numbered = numbered[-1:]
    return display.paragraphs([*blocks, *(incident_view.lines(*each, full=full, job=report.job) for each in numbered)])


def _lost_s(incident: Incident) -> float:
    return incident.lost_s + incident.probably_repeated_s


def _repeats(numbered: Sequence[tuple[int, Incident]]) -> list[Line]:
    """A rank that fails again and again points to its node."""
    alike = defaultdict(list)
    for number, incident in numbered:
        alike[kind_text(incident), ranges_text(incident.ranks, most=2) or "-"].append((number, _lost_s(incident)))
    commonest = sorted(alike.items(), key=lambda item: -len(item[1]))[:_MAX_REPEATS]
    rows = [
        [str(len(found)), *key, duration_text(sum(s for _, s in found)), ranges_text((n for n, _ in found), most=6)]
        for key, found in commonest
        if len(found) > 1
    ]
    return display.table(("times", "kind", "ranks", "lost", "incidents"), [(row, "") for row in rows]) if rows else []


def _list(numbered: Sequence[tuple[int, Incident]]) -> list[Line]:
    # The first is often the one that explains the rest.
    listed = [numbered[0], *numbered[1:][-(_MAX_LISTED - 1) :]]
    rows = [
        ([str(number), display.clock_text(each.at), kind_text(each), duration_text(_lost_s(each)), each.summary], "")
        for number, each in listed
    ]
    table = display.table(("#", "when", "kind", "lost", "summary"), rows)
    if width := display.width():
        table = [Line(f"{text[: width - 3]}..." if len(text) > width else text, style) for text, style in table]
    if skipped := len(numbered) - len(listed):
        table.insert(2, Line(f"... {skipped} more", "dim"))
    return [*table, Line("The last one follows. --show N shows another, and --all every one.", "dim")]
