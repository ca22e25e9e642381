"""`supervisor jobs`."""

from __future__ import annotations

from typing import Any

import click

from nccl_supervisor.proto.text import count_text, duration_text
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import JobEntry
from nccl_supervisor.supervisor.cli.client import names
from nccl_supervisor.supervisor.cli.client.as_json import as_json, dumps
from nccl_supervisor.supervisor.cli.client.client import Client
from nccl_supervisor.supervisor.cli.flags import trust
from nccl_supervisor.supervisor.view import cost
from nccl_supervisor.supervisor.view.terminal import display
from nccl_supervisor.supervisor.view.terminal.display import Line

_DEFAULT_LAST = 20
_EVERY = 2**31
_HEADERS = ("job", "id", "script", "outcome", "started", "time", "ranks", "restarts", "incidents", "lost")
_GPU_HEADERS = ("GPU-hours", "of them lost")
_STYLES = {"running": "green", "failed": "red", "unreachable": "red", "unknown": "yellow", "damaged": "yellow"}


@click.command(params=[*trust.CLIENT_FLAGS])
@click.option("--last", type=click.IntRange(0), metavar="N", help="How many ended jobs to list.  [default: 20]")
@click.option("--all", "every", is_flag=True, help="List every job that the history has.")
@click.option("--json", "in_json", is_flag=True, help='Print {"jobs": [ENTRY, ...], "earlier": COUNT}.')
def jobs(last: int | None, every: bool, in_json: bool, **flags: Any) -> None:
    """List running and ended jobs, with their outcome, restarts and cost.

    \b
    Example:
      supervisor jobs --last 5
    """
    if every and last is not None:
        raise click.UsageError("--last limits the list, and --all does not. Drop one.")
    most = _EVERY if every else _DEFAULT_LAST if last is None else min(last, _EVERY)
    client = Client(flags)
    known = client.known(described=most)
    client.tell_of_history(found=bool(known))
    ended = [job for job in known if not job.running]
    listed = [*(job for job in known if job.running), *ended[:most]]
    earlier = len(known) - len(listed)
    if in_json:
        click.echo(dumps({"jobs": list(map(_document, listed)), "earlier": earlier}))
    elif not known:
        click.echo(f"No job has run {client.where}. {client.how_to_start}")
    else:
        more = [Line(f"and {count_text(earlier, 'earlier job')}: --all lists them", "dim")] if earlier else []
        display.show([*_table(listed), *more])


def _document(job: JobEntry) -> dict[str, Any]:
    return as_json(job) | {"script": names.script_of(job), "outcome": _outcome(job)}


def _outcome(job: JobEntry) -> str:
    if job.deserted:
        return "unreachable"
    if not job.described:
        return "damaged"
    is_known = (job.running or job.HasField("exit_status")) and job.state in Report.State.values()
    return Report.State.Name(job.state).lower() if is_known else "unknown"


def _table(listed: list[JobEntry]) -> list[Line]:
    headers = _HEADERS + _GPU_HEADERS * any(job.gpu_hours for job in listed)
    rows = [(_row(job)[: len(headers)], _STYLES.get(_outcome(job), "")) for job in listed]
    lines = display.table(headers, rows, width=display.width(), expendable=["ranks", "script", "id", "incidents"])
    if any(job.probably_repeated_s for job in listed):
        lines.append(Line("~ includes the work since the last save, which was probably repeated", "dim"))
    return lines


def _row(job: JobEntry) -> list[str]:
    start = [job.job, job.id, names.script_of(job) or "-", _outcome(job), display.clock_text(job.started_at)[:16]]
    if not job.described:
        return start + ["-"] * (len(_HEADERS + _GPU_HEADERS) - len(start))
    about = "~" * bool(job.probably_repeated_s)
    return [
        *start,
        duration_text(job.updated_at - job.started_at) if job.updated_at else "-",
        *map(str, (job.rank_count, job.restarts, job.incident_count)),
        about + duration_text(job.lost_s + job.probably_repeated_s),
        *((cost.hours_text(job.gpu_hours), about + cost.hours_text(job.lost_gpu_hours)) if job.gpu_hours else "--"),
    ]
