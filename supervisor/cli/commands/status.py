"""`supervisor status`."""

from __future__ import annotations

from typing import Any

import click

from nccl_supervisor.supervisor.cli.client.as_json import as_json, dumps
from nccl_supervisor.supervisor.cli.client.client import Client
from nccl_supervisor.supervisor.cli.client.following import Follower
from nccl_supervisor.supervisor.cli.commands import completion, live
from nccl_supervisor.supervisor.cli.flags import trust
from nccl_supervisor.supervisor.cli.flags.values import Duration
from nccl_supervisor.supervisor.view.summary import summarize
from nccl_supervisor.supervisor.view.terminal import display, status_view
from nccl_supervisor.supervisor.view.terminal.display import Line


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("job", default="", shell_complete=completion.known_jobs)
@click.option("--watch", "-w", is_flag=True, help="Keep the view up to date until the job ends.")
@click.option(
    "--interval",
    "interval_s",
    type=Duration(),
    help="Time between updates of --watch.  [default: 1s, or more above 4,000 ranks]",
)
@click.option("--json", "in_json", is_flag=True, help='Print {"jobs": [REPORT, ...]}. With --watch, one a line.')
def status(job: str, watch: bool, interval_s: float | None, in_json: bool, **flags: Any) -> None:
    """Show whether jobs are training, and who waits for whom.

    With no name: the jobs that are running. With one: that job, also after it has ended.

    \b
    Example:
      supervisor status llama-ft --watch
    """
    if interval_s and not watch:
        raise click.UsageError("--interval has no meaning without --watch. Give both.")
    client = Client(flags)
    if watch:
        live.watch(Follower(client, job, interval_s), in_json=in_json)
        return
    reports = client.running(job)
    running = bool(reports)
    if job and not running:
        if (past := client.past(job)) is None:
            raise client.unknown_job(job)
        reports = [past]
    if in_json:
        click.echo(dumps({"jobs": [as_json(report) for report in reports]}))
    elif reports:
        display.show(
            display.paragraphs(status_view.lines(each, running=running, width=display.width()) for each in reports)
        )
    else:
        _print_no_job(client)


def _print_no_job(client: Client) -> None:
    click.echo(client.no_job_text)
    try:
        if last := client.past(""):
            which, how = status_view.heading(last, summarize(last, supervised=False))
            display.show([Line(f"The last one was {which.text}"), how, Line("  more: supervisor jobs", "dim")])
    except click.ClickException as error:
        client.warn(error.format_message())
