"""`supervisor status`."""

from __future__ import annotations

import contextlib
import shlex

import click

from nccl_supervisor.proto.text import collective_text, count_text, place_text, plain, ranges_text, signal_text
from nccl_supervisor.proto.v1.report_pb2 import Incident, RankStatus, Report
from nccl_supervisor.supervisor.cli import client, display
from nccl_supervisor.supervisor.cli.as_json import as_json, dumps

_HEADERS = ("rank", "node", "pid", "state", "last collective", "per s", "waits for", "at")
_STYLES = {RankStatus.WAITING: "yellow", RankStatus.CRASHED: "red", RankStatus.STOPPED: "red"}


@click.command()
@click.argument("job", default="")
@click.option("--json", "in_json", is_flag=True, help='Print {"jobs": [REPORT, ...]}.')
def status(job: str, in_json: bool) -> None:
    """Show this machine's jobs, and who waits for whom.

    With a name, show that job, also after it has ended.

    \b
    Example:
      supervisor status llama-ft
    """
    reports = client.running_reports(job)
    running = bool(reports)
    if job and not running:
        if (past := client.past_report(job)) is None:
            raise client.unknown_job(job)
        reports = [past]
    if in_json:
        click.echo(dumps({"jobs": [as_json(report) for report in reports]}))
    elif not reports:
        _print_no_job()
    for index, report in enumerate([] if in_json else reports):
        click.echo("\n" * bool(index) + display.headline(report, running=running))
        _print_job(report)


def _print_no_job() -> None:
    click.echo(f"No job is running on this machine. {client.HOW_TO_START}")
    with contextlib.suppress(click.ClickException):
        if last := client.past_report(""):
            click.echo(f"The last one was {display.headline(last, running=False)}")


def _print_job(report: Report) -> None:
    awaited = {rank for each in report.ranks for rank in each.waits_for}
    rows = [(_row(each), _STYLES.get(each.state, "red" if each.rank in awaited else "")) for each in report.ranks]
    if rows:
        display.print_table(_HEADERS, rows)
    for wait in report.waits:
        click.echo(plain(wait))
    if report.incidents:
        last = report.incidents[-1]
        kind, count = Incident.Kind.Name(last.kind).lower(), count_text(len(report.incidents), "incident")
        click.echo(plain(f"last incident: attempt {last.attempt}: {kind}: {last.summary}"))
        click.echo(plain(f"{count} in all: supervisor incidents {shlex.quote(report.job)}"))


def _row(rank: RankStatus) -> list[str]:
    state = RankStatus.State.Name(rank.state).lower()
    if rank.state == RankStatus.CRASHED:
        state += f" ({signal_text(-rank.exit_status) if rank.exit_status < 0 else rank.exit_status})"
    return [
        str(rank.rank),
        rank.node,
        str(rank.pid or "-"),
        state,
        collective_text(rank.last_collective) if rank.HasField("last_collective") else "-",
        f"{rank.collectives_per_s:.1f}",
        ranges_text(rank.waits_for) or "-",
        place_text(rank.site) if rank.HasField("site") else "-",
    ]
