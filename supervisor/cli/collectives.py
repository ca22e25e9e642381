"""`supervisor collectives`."""

from __future__ import annotations

import time
from collections.abc import Iterator
from typing import Any

import click

from nccl_supervisor.proto.text import plain, ranges_text, tensors_text
from nccl_supervisor.proto.v1.observation_pb2 import Collective, Group, Look
from nccl_supervisor.proto.v1.supervisor_pb2 import Inspection
from nccl_supervisor.supervisor.cli import display, trust
from nccl_supervisor.supervisor.cli.as_json import as_json, dumps
from nccl_supervisor.supervisor.cli.client import HOW_TO_START, Client

_GROUP_HEADERS = ("group", "description", "backend", "members", "creation", "created", "timeout")
_HEADERS = ("rank", "group", "seq", "operation", "inputs", "outputs", "state", "duration")


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("job", default="")
@click.option("--last", type=click.IntRange(1), help="How many of each rank.  [default: 5; with --json, all]")
@click.option("--json", "in_json", is_flag=True, help="Print each rank's groups and collectives.")
def collectives(job: str, last: int | None, in_json: bool, **flags: Any) -> None:
    """Show a running job's groups and last collectives.

    \b
    Example:
      supervisor collectives llama-ft --last 20
    """
    client = Client(flags)
    found = client.inspections(job)
    if job and not found:
        raise click.UsageError(
            f"no job named {job} is running. `supervisor incidents --json` has those of past faults."
        )
    if in_json:
        click.echo(dumps({"jobs": [_document(inspection, last) for inspection in found]}))
        return
    if not found:
        click.echo(f"No job is running {client.where}. {HOW_TO_START}")
    for index, inspection in enumerate(found):
        click.echo("\n" * bool(index) + plain(f"job {inspection.job}: attempt {inspection.attempt}"))
        _print_tables(inspection, last or 5)


def _members(group: Group) -> list[int]:
    return [rank for each in group.members for rank in range(each.start, each.stop, each.step or 1)]


def _recent(look: Look, last: int | None) -> Iterator[tuple[Collective, Group]]:
    groups = {(group.backend, group.name): group for group in look.groups}
    for collective in look.collectives[-last if last else 0 :]:
        yield collective, groups.get((collective.backend, collective.group), Group())


def _document(inspection: Inspection, last: int | None) -> dict[str, Any]:
    ranks = [
        {
            "rank": seen.rank,
            "stale": seen.look.stale or not seen.HasField("look"),
            "groups": [as_json(group) | {"members": _members(group)} for group in seen.look.groups],
            "collectives": [as_json(each) | {"members": _members(group)} for each, group in _recent(seen.look, last)],
        }
        for seen in inspection.ranks
    ]
    return {"job": inspection.job, "attempt": inspection.attempt, "ranks": ranks}


def _print_tables(inspection: Inspection, last: int) -> None:
    groups = {(g.backend, g.name, tuple(_members(g))): g for seen in inspection.ranks for g in seen.look.groups}
    if groups:
        display.print_table(_GROUP_HEADERS, [(_group_row(group), "") for group in groups.values()])
        click.echo()
        recent = [(seen.rank, each) for seen in inspection.ranks for each, _ in _recent(seen.look, last)]
        styles = {Collective.FINISHED: "", Collective.UNKNOWN: ""}
        display.print_table(_HEADERS, [(_row(rank, each), styles.get(each.state, "yellow")) for rank, each in recent])
    else:
        click.echo("No rank has a group yet.")
    if silent := [seen.rank for seen in inspection.ranks if not seen.HasField("look")]:
        click.echo(f"No answer from: {ranges_text(silent)}")
    if stale := [seen.rank for seen in inspection.ranks if seen.look.stale]:
        click.echo(f"From an earlier look, to spare the workers: {ranges_text(stale)}")


def _group_row(group: Group) -> list[str]:
    return [
        group.name[:12],
        "-" if group.description in ("", "undefined") else group.description,
        group.backend,
        ranges_text(_members(group)) or "?",
        f"{group.creation}{', destroyed' if group.destroyed else ''}",
        time.strftime("%H:%M:%S", time.localtime(group.created_at)),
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
