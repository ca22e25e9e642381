"""`supervisor incidents`."""

from __future__ import annotations

from typing import Any

import click

from nccl_supervisor.proto.text import collective_text, incident_text, plain, site_text, tensors_text
from nccl_supervisor.proto.v1.observation_pb2 import RankObservation
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.cli import display, trust
from nccl_supervisor.supervisor.cli.as_json import as_json, dumps
from nccl_supervisor.supervisor.cli.client import HOW_TO_START, Client

_SHOWN_RANKS = 2
_SHOWN_FRAMES = 12
_SHOWN_COLLECTIVES = 3


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("job", default="")
@click.option("--json", "in_json", is_flag=True, help='Print {"jobs": [REPORT, ...]}, with all the evidence.')
def incidents(job: str, in_json: bool, **flags: Any) -> None:
    """List what went wrong in a job, also after it has ended.

    With no name: the jobs that are running, or else the last one.

    \b
    Example:
      supervisor incidents llama-ft
    """
    client = Client(flags)
    reports = client.running(job)
    running = bool(reports)
    if not running and (past := client.past(job)):
        reports = [past]
    if job and not reports:
        raise client.unknown_job(job)
    if in_json:
        click.echo(dumps({"jobs": [as_json(report) for report in reports]}))
        return
    if not reports:
        click.echo(f"No job has run {client.where}. {HOW_TO_START}")
    for index, report in enumerate(reports):
        click.echo("\n" * bool(index) + display.headline(report, running=running))
        if not report.incidents:
            click.echo("No incidents.")
        for incident in report.incidents:
            _print_incident(incident)


def _print_incident(incident: Incident) -> None:
    click.echo(f"\n{display.clock_text(incident.at)}  {incident_text(incident)}")
    blamed = [seen for seen in incident.evidence.ranks if seen.rank in incident.ranks]
    for seen in (blamed or incident.evidence.ranks[:1])[:_SHOWN_RANKS]:
        for line in _evidence_lines(seen):
            click.echo(f"  {plain(line)}")


def _evidence_lines(seen: RankObservation) -> list[str]:
    lines = []
    error = seen.look.error if seen.look.HasField("error") else seen.look.handling
    stacks = seen.dumped_stacks or seen.look.stacks
    if error.traceback:
        lines += [f"rank {seen.rank}'s traceback:", *(f"  {line}" for line in error.traceback.splitlines())]
    elif stacks and stacks[0].frames and not (seen.HasField("exit") and seen.look.HasField("ending")):
        lines.append(f"rank {seen.rank}'s main thread, innermost call last:")
        lines += [f"  {site_text(frame)}" for frame in reversed(stacks[0].frames[:_SHOWN_FRAMES])]
    if last := seen.look.collectives[-_SHOWN_COLLECTIVES:]:
        shown = ", ".join(f"{collective_text(each)} {tensors_text(each)}".strip() for each in last)
        lines.append(f"rank {seen.rank}'s last collectives: {shown}")
    return lines
