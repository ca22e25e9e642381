"""`supervisor status`."""

from __future__ import annotations

import contextlib
import shlex
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import click

from nccl_supervisor.proto.text import (
    collective_text,
    count_text,
    place_text,
    plain,
    ranges_text,
    seconds_text,
    signal_text,
)
from nccl_supervisor.proto.v1.report_pb2 import Incident, RankStatus, Report
from nccl_supervisor.supervisor.cli import display, trust
from nccl_supervisor.supervisor.cli.as_json import as_json, dumps
from nccl_supervisor.supervisor.cli.client import HOW_TO_START, Client

_MAX_ROWS = 16
_MAX_WAITS = 3
_HEADERS = ("rank", "node", "pid", "state", "last collective", "per s", "waits for", "at")
_STYLES = {
    RankStatus.WAITING: "yellow",
    RankStatus.CRASHED: "red",
    RankStatus.STOPPED: "red",
    RankStatus.UNREACHABLE: "red",
}


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("job", default="")
@click.option("--json", "in_json", is_flag=True, help='Print {"jobs": [REPORT, ...]}.')
def status(job: str, in_json: bool, **flags: Any) -> None:
    """Show this machine's jobs, and who waits for whom.

    With a name, show that job, also after it has ended.

    \b
    Example:
      supervisor status llama-ft
    """
    client = Client(flags)
    reports = client.running(job)
    running = bool(reports)
    if job and not running:
        if (past := client.past(job)) is None:
            raise client.unknown_job(job)
        reports = [past]
    if in_json:
        click.echo(dumps({"jobs": [as_json(report) for report in reports]}))
    elif not reports:
        _print_no_job(client)
    for index, report in enumerate([] if in_json else reports):
        click.echo("\n" * bool(index) + display.headline(report, running=running))
        _print_job(report)


def _print_no_job(client: Client) -> None:
    click.echo(f"No job is running {client.where}. {HOW_TO_START}")
    with contextlib.suppress(click.ClickException):
        if last := client.past(""):
            click.echo(f"The last one was {display.headline(last, running=False)}")


def _print_job(report: Report) -> None:
    awaited = {rank for each in report.ranks for rank in each.waits_for}
    sets = _folded(report.ranks, awaited) if len(report.ranks) > _MAX_ROWS else [[each] for each in report.ranks]
    styles = (_STYLES.get(alike[0].state, "red" if alike[0].rank in awaited else "") for alike in sets)
    rows = list(zip(map(_row, sets[:_MAX_ROWS]), styles, strict=False))
    if rows:
        display.print_table(_HEADERS, rows)
    if hidden := sum(map(len, sets[_MAX_ROWS:])):
        click.echo(f"and {hidden} more ranks; --json has all")
    if report.spares:
        click.echo(plain(f"{count_text(len(report.spares), 'spare')}: {', '.join(report.spares[:8])}"))
    if report.held_s:
        click.echo(f"on hold for {seconds_text(report.held_s)} more")
    for wait in report.waits[:_MAX_WAITS]:
        click.echo(plain(wait))
    if report.incidents:
        last = report.incidents[-1]
        kind, count = Incident.Kind.Name(last.kind).lower(), count_text(len(report.incidents), "incident")
        click.echo(plain(f"last incident: attempt {last.attempt}: {kind}: {last.summary}"))
        click.echo(plain(f"{count} in all: supervisor incidents {shlex.quote(report.job)}"))


def _folded(ranks: Sequence[RankStatus], awaited: set[int]) -> list[list[RankStatus]]:
    """Like ranks share a row. The awaited come first, then the smallest sets, where the odd ones are."""
    sets: dict[object, list[RankStatus]] = defaultdict(list)
    for each in ranks:
        waiting = (each.site.file, each.site.line, *each.waits_for) if each.state == RankStatus.WAITING else ()
        sets[each.rank not in awaited, each.state, each.exit_status, waiting].append(each)
    return sorted(sets.values(), key=lambda alike: (alike[0].rank not in awaited, len(alike)))


def _row(alike: list[RankStatus]) -> list[str]:
    rank, nodes = alike[0], {each.node for each in alike}
    state = RankStatus.State.Name(rank.state).lower()
    if rank.state == RankStatus.CRASHED:
        state += f" ({signal_text(-rank.exit_status) if rank.exit_status < 0 else rank.exit_status})"
    return [
        ranges_text((each.rank for each in alike), most=3),
        rank.node if len(nodes) == 1 else f"{len(nodes)} nodes",
        str(rank.pid) if rank.pid and len(alike) == 1 else "-",
        state,
        collective_text(rank.last_collective) if rank.HasField("last_collective") else "-",
        f"{rank.collectives_per_s:.1f}",
        ranges_text(rank.waits_for) or "-",
        place_text(rank.site) if rank.HasField("site") else "-",
    ]
