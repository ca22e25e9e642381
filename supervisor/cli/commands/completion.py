"""`supervisor completion`, and the names of jobs for the shell to offer."""

from __future__ import annotations

import contextlib
import shlex

import click

from nccl_supervisor.supervisor.cli.client.client import Client

_VARIABLE = "_SUPERVISOR_COMPLETE"


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script that completes commands, flags and job names.

    \b
    Example:
      eval "$(supervisor completion bash)"
    """
    from click.shell_completion import get_completion_class

    writer = get_completion_class(shell)
    assert writer is not None
    click.echo(writer(context.find_root().command, {}, "supervisor", _VARIABLE).source())
    if shell == "bash":
        click.echo("compopt -o default supervisor")  # Where we offer nothing, as for a script, bash offers files.


def running_jobs(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    return _names(context, typed, past=False)


def known_jobs(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    return _names(context, typed, past=True)


def _names(context: click.Context, typed: str, *, past: bool) -> list[str]:
    names: set[str] = set()
    # Any complaint would land in the middle of the line that is being typed.
    with contextlib.suppress(click.ClickException):
        client = Client(context.params)
        client.warn = lambda _: None
        names.update(job.job for job in client.known() if past or job.running)
    # Bash inserts a name as it is, and would run one such as `$(command)`.
    return sorted(name for name in names if name.startswith(typed) and shlex.quote(name) == name)
