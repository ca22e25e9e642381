"""`supervisor restart`, `stop`, `hold`, `drain` and `budget`: the operator's hand."""

from __future__ import annotations

from typing import Any

import click

from nccl_supervisor.proto.text import count_text, plain, seconds_text
from nccl_supervisor.proto.transport import MAX_RESTARTS
from nccl_supervisor.proto.v1.supervisor_pb2 import ControlRequest
from nccl_supervisor.supervisor.cli.client.client import Client
from nccl_supervisor.supervisor.cli.commands import completion
from nccl_supervisor.supervisor.cli.flags import trust
from nccl_supervisor.supervisor.cli.flags.values import Count, Duration


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("job", default="", shell_complete=completion.running_jobs)
@click.option("--from-disk", is_flag=True, help="Drop the kept state, so that the script loads its own checkpoint.")
def restart(job: str, from_disk: bool, **flags: Any) -> None:
    """Restart a job's workers. A save under way is finished first, and no restart of its budget is used.

    \b
    Example:
      supervisor restart llama-ft
    """
    report = Client(flags).control(job, ControlRequest(command=ControlRequest.RESTART, from_disk=from_disk))
    click.echo(f"Restarting job {plain(report.job)}.")


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("job", default="", shell_complete=completion.running_jobs)
def stop(job: str, **flags: Any) -> None:
    """Stop a job, as SIGTERM to all its nodes would.

    \b
    Example:
      supervisor stop llama-ft
    """
    report = Client(flags).control(job, ControlRequest(command=ControlRequest.STOP))
    click.echo(f"Stopping job {plain(report.job)}. Its workers have their --shutdown-timeout to save.")


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("job", default="", shell_complete=completion.running_jobs)
@click.option("--for", "hold_s", type=Duration(), help="How long the hold lasts.")
@click.option("--release", is_flag=True, help="End the hold now.")
def hold(job: str, hold_s: float | None, release: bool, **flags: Any) -> None:
    """Run no timeout in a job for a while. Crashes and proved faults are still acted on.

    \b
    Example:
      supervisor hold llama-ft --for 20m
    """
    if release == (hold_s is not None):
        raise click.UsageError("give either --for DURATION or --release.")
    report = Client(flags).control(job, ControlRequest(command=ControlRequest.HOLD, hold_s=hold_s or 0))
    until = (
        f"is on hold for {seconds_text(hold_s)}. PyTorch's own timeout still runs" if hold_s else "is no longer on hold"
    )
    click.echo(f"Job {plain(report.job)} {until}.")


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("node")
@click.argument("job", default="", shell_complete=completion.running_jobs)
def drain(node: str, job: str, **flags: Any) -> None:
    """Move a node's ranks to a spare at the next commit, with their kept state. No restart of the budget is used.

    \b
    Example:
      supervisor drain node-b llama-ft
    """
    report = Client(flags).control(job, ControlRequest(command=ControlRequest.DRAIN, node=plain(node.strip())))
    click.echo(f"Draining {plain(node.strip())} in job {plain(report.job)}.")


@click.command(params=[*trust.CLIENT_FLAGS])
@click.argument("job", default="", shell_complete=completion.running_jobs)
@click.option(
    "--max-restarts",
    type=Count(0, MAX_RESTARTS),
    required=True,
    metavar="N",
    help="In place of the number that the job was launched with. The restarts used still count.",
)
def budget(job: str, max_restarts: int, **flags: Any) -> None:
    """Give a running job more restarts, or fewer. Its workers are not disturbed.

    \b
    Example:
      supervisor budget llama-ft --max-restarts 10
    """
    client = Client(flags)
    before = client.control(job, ControlRequest(command=ControlRequest.BUDGET, max_restarts=max_restarts))
    for report in client.running(before.id, look=False):
        click.echo(f"Job {plain(report.job)} has {count_text(report.max_restarts - report.restarts, 'restart')} left.")
