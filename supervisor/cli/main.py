"""The entry point: the group of commands, and the one place where errors become a line and an exit status."""

from __future__ import annotations

import os
import signal
import sys
from typing import NoReturn

import click

from nccl_supervisor.agent.launched.launch import LaunchError
from nccl_supervisor.proto.text import plain
from nccl_supervisor.supervisor.cli.commands.agent import agent
from nccl_supervisor.supervisor.cli.commands.bundle import bundle
from nccl_supervisor.supervisor.cli.commands.collectives import collectives
from nccl_supervisor.supervisor.cli.commands.completion import completion
from nccl_supervisor.supervisor.cli.commands.control import budget, drain, hold, restart, stop
from nccl_supervisor.supervisor.cli.commands.doctor import doctor
from nccl_supervisor.supervisor.cli.commands.export import export
from nccl_supervisor.supervisor.cli.commands.incidents import incidents
from nccl_supervisor.supervisor.cli.commands.jobs import jobs
from nccl_supervisor.supervisor.cli.commands.logs import logs
from nccl_supervisor.supervisor.cli.commands.run import run
from nccl_supervisor.supervisor.cli.commands.serve import serve
from nccl_supervisor.supervisor.cli.commands.stacks import stacks
from nccl_supervisor.supervisor.cli.commands.status import status
from nccl_supervisor.supervisor.cli.flags import variables

USAGE_STATUS = 2


@click.group(
    commands=[
        *(run, agent, serve),
        *(jobs, status, incidents, logs, bundle, stacks, collectives),
        *(restart, stop, hold, drain, budget),
        *(doctor, export, completion),
    ],
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(package_name="nccl-supervisor")
@click.pass_context
def supervisor(context: click.Context) -> None:
    """Keep distributed PyTorch training running, and name the rank and line at fault when it breaks.

    \b
    Example, in place of torchrun:
      supervisor run --nproc-per-node=8 --max-restarts=3 train.py
    """
    if context.invoked_subcommand is None:
        click.echo(context.get_help())


def main() -> NoReturn:
    _quieten_grpc()
    variables.tidy(os.environ)
    origins = variables.Origins()
    try:
        sys.exit(supervisor.main(prog_name="supervisor", standalone_mode=False, obj=origins))
    except (click.NoSuchOption, click.BadOptionUsage, click.MissingParameter) as error:
        command = error.ctx.command_path if error.ctx else "supervisor"
        _fail(f"{error.format_message()} See `{command} --help`.", USAGE_STATUS)
    except click.ClickException as error:
        _fail(origins.explain(error.format_message()), error.exit_code)
    except LaunchError as error:
        _fail(origins.explain(str(error)), USAGE_STATUS)
    except (click.Abort, KeyboardInterrupt):
        os._exit(128 + signal.SIGINT)  # Python would first wait for a call that is under way.
    except BrokenPipeError:
        os._exit(128 + signal.SIGPIPE)  # Python would try to flush the pipe once more, and complain.


def _quieten_grpc() -> None:
    """Its C core logs each failed bind and handshake, which we report in our own words."""
    if "GRPC_VERBOSITY" not in os.environ:
        os.putenv("GRPC_VERBOSITY", "NONE")  # Unlike os.environ, which the workers' environment is made from.


def _fail(message: str, exit_status: int) -> NoReturn:
    click.echo(f"supervisor: {plain(message)}", err=True)
    sys.exit(exit_status)
