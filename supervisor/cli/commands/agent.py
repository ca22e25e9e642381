"""`supervisor agent`: the companion and the sidecar."""

from __future__ import annotations

import os
import re
import shutil
import signal
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import click

from nccl_supervisor.agent.core.reruns import Reruns
from nccl_supervisor.ncclext.shared.messages import SOCKET_VARIABLE
from nccl_supervisor.proto.text import count_text
from nccl_supervisor.proto.timeouts import DEFAULT_SHUTDOWN_TIMEOUT_S
from nccl_supervisor.proto.transport import MAX_NODES, MAX_RESTARTS, new_id
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec
from nccl_supervisor.supervisor.cli.client import local_jobs
from nccl_supervisor.supervisor.cli.flags import budget, job_flags, keeping, rendezvous, trust, values
from nccl_supervisor.supervisor.cli.flags.values import Duration, our_flag

_STOP_SIGNALS = (signal.SIGHUP, signal.SIGQUIT)
_MAX_SOCKET_PATH = 107


@click.command(
    params=[
        *job_flags.FLAGS,
        our_flag(
            "max-restarts",
            "Companion: how often the whole command may be started again, for a script that starts its own ranks.",
            type=values.Count(0, MAX_RESTARTS),
            default=0,
            metavar="N",
        ),
        *budget.FLAGS,
        our_flag(
            "shutdown-timeout",
            "Time for workers to finish a save before they are killed.  [default: 30s]",
            type=Duration(allow_zero=True),
            default=DEFAULT_SHUTDOWN_TIMEOUT_S,
        ),
        our_flag("socket", "Sidecar: where workers attach. Give them the same variable.", metavar="PATH"),
        our_flag("exit-with-trainer", "Sidecar: exit with 0 once the trainer's processes are gone.", is_flag=True),
    ],
    context_settings={"allow_interspersed_args": False},
    epilog="The flags are also read from NCCL_SUPERVISOR_<FLAG>. Durations are seconds, or 90s, 5min, 1h30m.",
)
@click.argument("command", nargs=-1, type=click.UNPROCESSED, metavar="[-- COMMAND]")
def agent(command: tuple[str, ...], **flags: Any) -> None:
    """Watch workers that another launcher, or the script itself, starts.

    With a command it is that command's companion. Without one it is a sidecar, for the workers that attach to its
    socket.

    \b
    Examples:
      supervisor agent -- torchrun --nproc-per-node=8 --max-restarts=3 train.py
      supervisor agent --max-restarts=3 -- python train.py
      supervisor agent --socket=/run/nccl-supervisor/agent.sock
    """
    job_flags.survive_warnings()
    if command and not shutil.which(command[0]):
        raise click.UsageError(f"cannot run {command[0]}: no such program. Give its path, and make it executable.")
    if flags["max_restarts"] and not command:
        raise click.UsageError("--max-restarts needs a command to start again. Give a sidecar's launcher its own.")
    path = None if command else _socket_path(flags["socket"])
    supervisor = flags["supervisor"] and values.host_port("--supervisor", flags["supervisor"], rendezvous.DAEMON_PORT)
    spec, is_named = _job_spec(flags, command), flags["job"] or _run_id(command) or not command
    owner = spec.name if is_named else keeping.name_of_command(_program(command), command)
    setup = job_flags.setup(flags, spec, supervisor, owner)
    setup.hello.workers, setup.hello.sidecar = 1, path is not None
    watched = f"the workers that have {SOCKET_VARIABLE}={path}" if path else f"the workers of {Path(command[0]).name}"
    watched += f", up to {count_text(spec.max_restarts, 'restart')} of the command" if spec.max_restarts else ""
    opening = ["; ".join([f"job {setup.hello.job.name}: watching {watched}", *setup.whereabouts])]
    if command and (flags["socket"] or flags["exit_with_trainer"]):
        opening.insert(0, "--socket and --exit-with-trainer have no effect with a command")
    if not spec.max_restarts and (flags["renew_after"] or flags["max_repeats"] or flags["no_restart_status"]):
        unused = "--renew-after, --max-repeats and --no-restart-status"
        opening.insert(0, f"{unused} have no effect without our own --max-restarts")
    reruns = Reruns(spec.max_restarts, flags["max_backoff"] or 0.0, flags["no_restart_status"])

    # The other commands should not pay for these.
    from nccl_supervisor.agent.external.companion import Companion
    from nccl_supervisor.agent.external.sidecar import Sidecar
    from nccl_supervisor.supervisor.cli.launch.launcher import Launcher

    with Launcher(setup) as launcher:
        watcher = (
            Sidecar(path, setup.hello, launcher.surroundings, exit_with_trainer=flags["exit_with_trainer"])
            if path
            else Companion(list(command), trust.environment_without_token(), setup.hello, launcher.surroundings, reruns)
        )
        status = launcher.run(watcher, _STOP_SIGNALS, opening)
    launcher.exit(status)


def _socket_path(given: str | None) -> Path:
    path = Path(given).absolute() if given else local_jobs.root() / "agent.sock"
    if len(os.fsencode(path)) > _MAX_SOCKET_PATH:
        raise click.UsageError(f"--socket: {path} is too long for a socket. Give at most {_MAX_SOCKET_PATH} bytes.")
    return path


def _run_id(command: Sequence[str]) -> str:
    named = re.search(r"\0--rdzv[-_]id[=\0]([^\0]+)", "\0".join(command))
    return named[1] if named else os.environ.get("PET_RDZV_ID", "")


def _program(command: Sequence[str]) -> str:
    return next((word for word in command if word.endswith(".py")), command[0] if command else "")


def _job_spec(flags: Mapping[str, Any], command: Sequence[str]) -> JobSpec:
    job_id, run_id, program = new_id(), _run_id(command), _program(command)
    if flags["supervisor"] and not (flags["job"] or run_id):
        raise click.UsageError("a supervisor tells the nodes of a job by its name. Give them all the same --job.")
    # A sidecar's successor must come to the same name.
    script = Path(program).stem
    spec = job_flags.job_spec(
        flags, job_id, run_id or (f"{script}-{job_id[:4]}" if command else socket.gethostname()), script
    )
    spec.escorted, spec.min_nodes, spec.max_nodes = True, 1, MAX_NODES
    if flags["max_restarts"]:
        budget.add_to(spec, flags)
        spec.reruns_command, spec.max_backoff_s = True, 0.0  # Each companion keeps the back-off.
    return spec
