"""`supervisor run`: its flags and their checks."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from nccl_supervisor.agent.launched.launch import Launch
from nccl_supervisor.proto.text import count_text, duration_text
from nccl_supervisor.proto.transport import new_id
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec
from nccl_supervisor.supervisor.cli.flags import budget, job_flags, keeping, rendezvous, torchrun, values
from nccl_supervisor.supervisor.cli.flags.values import our_flag

OUR_FLAGS = [
    *job_flags.FLAGS,
    *budget.FLAGS,
    our_flag(
        "standby",
        "Keep a paused worker ready for each rank, while a restart is left and memory is ample. "
        "With gpu it also sets up CUDA and NCCL, which takes GPU memory.",
        type=values.Word("auto", "gpu", "off"),
        default="auto",
        show_default=True,
    ),
    our_flag("preload", "Packages that standbys import too, such as transformers,datasets.", metavar="MODULES"),
]


@click.command(
    params=[*OUR_FLAGS, *torchrun.FLAGS],
    context_settings={"allow_interspersed_args": False, "token_normalize_func": torchrun.spelling},
    epilog="Our flags are also read from NCCL_SUPERVISOR_<FLAG>, and torchrun's from PET_<FLAG>. "
    "Durations are seconds, or 90s, 5min, 1h30m.",
)
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(script: str, arguments: tuple[str, ...], **flags: Any) -> None:
    """Launch and supervise a job, in place of torchrun.

    \b
    Example:
      supervisor run --nproc-per-node=8 --max-restarts=3 train.py --epochs 10
    """
    job_flags.survive_warnings()
    meeting = rendezvous.plan(flags)
    spec = _job_spec(flags, script, meeting)
    stop_signals = values.signals(flags["signals_to_handle"])
    preload = _modules(flags["preload"] or "")
    launch = torchrun.launch(flags, meeting, script, arguments, preload)
    owner = spec.name if flags["job"] or _run_id(flags) else keeping.name_of_command(script, arguments)
    setup = job_flags.setup(flags, spec, meeting.supervisor, owner)
    setup.hello.workers, setup.hello.command_digest = launch.workers, _digest(script, arguments)
    if meeting.node_rank is not None:
        setup.hello.node_rank = meeting.node_rank
    remarks = [*torchrun.remarks(flags), *meeting.remarks, *budget.remarks(spec)]
    if preload and not (launch.standbys and spec.max_restarts):
        remarks.append("--preload has no effect: standbys need a Python script, --max-restarts and --standby=auto")

    # The other commands should not pay for these.
    from nccl_supervisor.agent.launched.agent import LaunchedAgent
    from nccl_supervisor.agent.launched.logs import Logs
    from nccl_supervisor.supervisor.cli.launch.launcher import Launcher

    with Launcher(setup) as launcher:
        logs = Logs(launch, spec.name, launcher.surroundings.folder, launcher.stdout, launcher.stderr)
        if logs.kept:
            launcher.keep_log_in(logs.folder)
        opening = [_opening(spec, launch), *setup.whereabouts, *([f"logs in {logs.folder}"] if logs.kept else [])]
        agent = LaunchedAgent(launch, logs, setup.hello, launcher.surroundings)
        status = launcher.run(agent, stop_signals, [*remarks, "; ".join(opening)])
    launcher.exit(status, logs)


def _digest(script: str, arguments: tuple[str, ...]) -> str:
    """Two experiments often differ only in their folder."""
    words = [os.path.realpath(script) if os.path.exists(script) else script, *arguments]
    return hashlib.sha256(b"\0".join(map(os.fsencode, words))).hexdigest()[:16]


def _modules(text: str) -> tuple[str, ...]:
    names = tuple(filter(None, re.split(r"[,\s]+", text)))
    if odd := [name for name in names if not all(map(str.isidentifier, name.split(".")))]:
        raise click.UsageError(f"--preload: {odd[0]} is no module's name. Give names as `import` takes them.")
    return names


def _run_id(flags: Mapping[str, Any]) -> str:
    return "" if flags["rdzv_id"] == "none" or flags["standalone"] else flags["rdzv_id"]


def _job_spec(flags: Mapping[str, Any], script: str, meeting: rendezvous.Meeting) -> JobSpec:
    job_id = new_id()
    stem = script.rpartition(".")[2] if flags["module"] else Path(script).stem
    run_id = _run_id(flags)
    if meeting.max_nodes > 1 and flags["supervisor"] and not (flags["job"] or run_id):
        raise click.UsageError(
            "a supervisor tells the nodes of a job by its name. Give them all the same --job or --rdzv-id."
        )
    # The nodes of a job must come to the same name, whatever each of them runs.
    made_up = (
        f"job-{meeting.supervisor.port}" if meeting.supervisor and meeting.max_nodes > 1 else f"{stem}-{job_id[:4]}"
    )
    spec = job_flags.job_spec(flags, job_id, run_id or made_up, stem)
    spec.min_nodes, spec.max_nodes = meeting.min_nodes, meeting.max_nodes
    spec.join_timeout_s, spec.last_call_s = meeting.join_timeout_s, meeting.last_call_s
    budget.add_to(spec, flags)
    return spec


def _opening(spec: JobSpec, launch: Launch) -> str:
    text = f"job {spec.name}: starting {count_text(launch.workers, 'rank')}"
    if spec.max_nodes > 1:
        at_least = f"{spec.min_nodes} to " if spec.min_nodes < spec.max_nodes else ""
        text += f" on each of {at_least}{spec.max_nodes} nodes"
    if not spec.max_restarts:
        return f"{text}, no restarts"
    renewal = f", renewed after {duration_text(spec.renew_after_s)} of health" if spec.renew_after_s else ""
    return f"{text}, up to {count_text(spec.max_restarts, 'restart')}{renewal}"
