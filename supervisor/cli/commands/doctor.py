"""`supervisor doctor`."""

from __future__ import annotations

import os
import sys
from typing import NoReturn

import click

from nccl_supervisor.agent.launched.launch import UNFIT_STATUS
from nccl_supervisor.supervisor.cli.client.as_json import dumps
from nccl_supervisor.supervisor.cli.flags.values import Duration
from nccl_supervisor.supervisor.view.terminal import display

_STYLES = {"FAILED": "red", "warning": "yellow", "skipped": "dim"}


@click.command()
@click.option("--timeout", "timeout_s", type=Duration(), default=120, help="For each trial job.  [default: 2m]")
@click.option("--json", "in_json", is_flag=True, help='Print {"fit": BOOL, "checks": [...]}.')
def doctor(timeout_s: float, in_json: bool) -> NoReturn:
    """Check whether this node is fit to train, and whether we can watch its torch. Exits with 75 if not.

    \b
    Example:
      supervisor doctor
    """
    # The other commands should not pay for these.
    import asyncio

    from nccl_supervisor.agent.probes import doctor_checks, health
    from nccl_supervisor.supervisor.cli.commands import watch_check

    async def examine() -> list[health.Check]:
        gpus = health.GpuHealth(os.environ)
        await gpus.check()  # From here on it sees the Xids that the all-reduce may cause.
        trial = await doctor_checks.all_reduce(os.environ, timeout_s)
        checks = [*await gpus.check(), *doctor_checks.settings(os.environ), doctor_checks.shared_memory(), *trial]
        return checks if health.unfitness(checks) else [*checks, await watch_check.check(os.environ, timeout_s)]

    checks = asyncio.new_event_loop().run_until_complete(examine())
    fit = not health.unfitness(checks)
    if in_json:
        rows = [{"subject": each.subject, "outcome": each.outcome.name.lower(), "text": each.text} for each in checks]
        click.echo(dumps({"fit": fit, "checks": rows}))
    else:
        table = [
            ([each.subject, each.outcome.value, each.text], _STYLES.get(each.outcome.value, "")) for each in checks
        ]
        display.show(display.table(("check", "result", "detail"), table))
        click.echo(f"This node is {'fit' if fit else 'NOT fit'} to train.")
    sys.stdout.flush()
    os._exit(0 if fit else UNFIT_STATUS)  # A thread that is stuck in the driver must not hold up the exit.
