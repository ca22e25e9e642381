"""`supervisor collectives`."""

from __future__ import annotations

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import click

from nccl_supervisor.proto.text import count_text, plain, ranges_text, tensors_text
from nccl_supervisor.proto.v1.observation_pb2 import Collective, Group, Look
from nccl_supervisor.proto.v1.supervisor_pb2 import Inspection
from nccl_supervisor.supervisor.cli.client.as_json import as_json, dumps
from nccl_supervisor.supervisor.cli.client.client import Client
from nccl_supervisor.supervisor.cli.commands import completion
from nccl_supervisor.supervisor.cli.flags import trust
from nccl_supervisor.supervisor.cli.flags.values import Setting
from nccl_supervisor.supervisor.view.terminal import display, trace
from nccl_supervisor.supervisor.view.terminal.display import Line

_GROUP_HEADERS = ("group", "description", "backend", "members", "creation", "created", "timeout")
_HEADERS = ("rank", "group", "seq", "operation", "inputs", "outputs", "state", "duration")
# Spelled out for each collective of each rank, the members of a large job would fill gigabytes.
_MAX_LISTED_MEMBERS = 256


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("job", default="", shell_complete=completion.running_jobs)
@click.option(
    "--last",
    type=click.IntRange(1),
    metavar="N",
    help="How many of each rank.  [default: 5; with --json or --trace, all]",
)
@click.option(
    "--trace",
    "trace_file",
    type=click.Path(dir_okay=False, path_type=Path),
    cls=Setting,
    metavar="FILE",
    help="Write a timeline that Perfetto opens, in place of the tables.",
)
@click.option("--json", "in_json", is_flag=True, help="Print each rank's groups and collectives.")
def collectives(job: str, last: int | None, trace_file: Path | None, in_json: bool, **flags: Any) -> None:
    """Show a running job's groups and last collectives.

    \b
    Example:
      supervisor collectives llama-ft --trace timeline.json
    """
    client = Client(flags)
    found = [_write_trace(client, job, trace_file, last)] if trace_file else client.inspections(job)
    if in_json:
        click.echo(dumps({"jobs": [document(inspection, last) for inspection in found]}))
    elif not found:
        click.echo(client.no_job_text)
    elif not trace_file:
        display.show(display.paragraphs(lines(inspection, last or 5) for inspection in found))


def _write_trace(client: Client, job: str, path: Path, last: int | None) -> Inspection:
    [(inspection, report)] = client.inspections_with_reports(client.one_running(job).id)
    timeline = trace.document(inspection, {each.rank: each.node for each in report.ranks}, last)
    try:
        path.write_text(json.dumps(timeline))
    except OSError as error:
        raise click.ClickException(f"cannot write {path}: {error.strerror}. Give --trace another file.") from None
    count = count_text(sum(event["ph"] != "M" for event in timeline["traceEvents"]), "collective")
    ranks = count_text(sum(bool(seen.look.collectives) for seen in inspection.ranks), "rank")
    click.echo(plain(f"Wrote {count} of {ranks} to {path}. Open it in Perfetto."), err=True)
    for line in _caveats(inspection):
        click.echo(line.text, err=True)
    return inspection


def _members(group: Group) -> list[int]:
    return [rank for each in group.members for rank in range(each.start, each.stop, each.step or 1)]


def _membership(group: Group) -> dict[str, Any]:
    size = sum(len(range(each.start, each.stop, each.step or 1)) for each in group.members)
    listed = _members(group) if size <= _MAX_LISTED_MEMBERS else None
    return {"members": listed, "member_ranges": [as_json(each) for each in group.members]}


def _recent(look: Look, last: int | None) -> Iterator[tuple[Collective, Group]]:
    groups = {(group.backend, group.name): group for group in look.groups}
    for collective in look.collectives[-last if last else 0 :]:
        yield collective, groups.get((collective.backend, collective.group), Group())


def document(inspection: Inspection, last: int | None) -> dict[str, Any]:
    ranks = [
        {
            "rank": seen.rank,
            "stale": seen.look.stale or not seen.HasField("look"),
            "groups": [as_json(group) | _membership(group) for group in seen.look.groups],
            "collectives": [as_json(each) | _membership(group) for each, group in _recent(seen.look, last)],
        }
        for seen in inspection.ranks
    ]
    return {"job": inspection.job, "attempt": inspection.attempt, "ranks": ranks}


def lines(inspection: Inspection, last: int) -> list[Line]:
    head = [Line(f"job {inspection.job}: attempt {inspection.attempt}", "bold")]
    groups = {(g.backend, g.name, str(g.members)): g for seen in inspection.ranks for g in seen.look.groups}
    if not groups:
        return [*head, Line("No rank has a group yet."), *_caveats(inspection)]
    styles = {Collective.FINISHED: "", Collective.UNKNOWN: ""}
    rows = [
        (_row(seen.rank, each), styles.get(each.state, "yellow"))
        for seen in inspection.ranks
        for each, _ in _recent(seen.look, last)
    ]
    return [
        *head,
        *display.table(_GROUP_HEADERS, [(_group_row(group), "") for group in groups.values()]),
        Line(),
        *display.table(_HEADERS, rows, width=display.width(), expendable=["outputs"]),
        *_caveats(inspection),
    ]


def _caveats(inspection: Inspection) -> Iterator[Line]:
    if silent := [seen.rank for seen in inspection.ranks if not seen.HasField("look")]:
        yield Line(f"No answer from: {ranges_text(silent)}")
    if stale := [seen.rank for seen in inspection.ranks if seen.look.stale]:
        yield Line(f"From an earlier look, to spare the workers: {ranges_text(stale)}")


def _group_row(group: Group) -> list[str]:
    return [
        group.name[:12],
        "-" if group.description in ("", "undefined") else group.description,
        group.backend,
        ranges_text(_members(group)) or "?",
        f"{group.creation}{', destroyed' if group.destroyed else ''}",
        display.clock_text(group.created_at, date=False),
        f"{group.timeout_s:g} s",
    ]


def _row(rank: int, collective: Collective) -> list[str]:
    peers = ranges_text([*collective.sends_to, *collective.receives_from])
    return [
        str(rank),
        collective.group[:12],
        str(collective.seq),
        f"{collective.op} ({peers})" if peers else collective.op,
        tensors_text(collective) or "-",
        tensors_text(collective, outputs=True) or "-",
        Collective.State.Name(collective.state).lower(),
        f"{collective.duration_ms:.3f} ms" if collective.HasField("duration_ms") else "-",
    ]
