"""`supervisor run`: its flags and their checks."""

from __future__ import annotations

import signal
import uuid
from pathlib import Path
from typing import Any

import click

from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec
from nccl_supervisor.supervisor.cli import torchrun, values
from nccl_supervisor.supervisor.cli.report_file import ReportFile

_MAX_NAME = 128


def _flag(name: str, text: str, **settings: Any) -> click.Option:
    variable = f"NCCL_SUPERVISOR_{name.upper().replace('-', '_')}"
    return click.Option([f"--{name}"], help=text, envvar=variable, **settings)


OUR_FLAGS = [
    _flag("job", "The job's name. By default --rdzv-id, or the script's name.", metavar="NAME"),
    _flag("hang-timeout", "How long an idle rank may keep others waiting.  [default: 60s]", type=values.Duration()),
    _flag("busy-timeout", "The same for a working rank.  [default: just under the group's]", type=values.Duration()),
    _flag("stall-timeout", "How long all ranks may be idle while none waits.  [default: off]", type=values.Duration()),
    _flag(
        "max-backoff",
        "The longest pause between attempts that keep failing.  [default: 30s]",
        type=values.Duration(allow_zero=True),
        default=30,
    ),
    _flag("report", "Keep the job's state and incidents in this file, as JSON.", metavar="FILE"),
]


@click.command(
    params=[*OUR_FLAGS, *torchrun.FLAGS],
    context_settings={"allow_interspersed_args": False, "token_normalize_func": torchrun.spelling},
    epilog="Our flags are also read from NCCL_SUPERVISOR_<FLAG>, and torchrun's from PET_<FLAG>. "
    "Durations are seconds, or 90s, 5m, 2h.",
)
@click.argument("script")
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(script: str, arguments: tuple[str, ...], **flags: Any) -> None:
    """Launch and supervise a job, in place of torchrun.

    \b
    Example:
      supervisor run --nproc-per-node=8 --max-restarts=3 train.py --epochs 10
    """
    # A scheduler's warning must not kill us while we start up. A handler, unlike SIG_IGN, is not inherited.
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    spec = _job_spec(flags, script)
    stop_signals = values.signals(flags["signals_to_handle"])
    report = ReportFile.checked(flags["report"]) if flags["report"] else None
    launch = torchrun.launch(flags, script, arguments)

    from nccl_supervisor.supervisor.cli.launcher import run_job  # The other commands should not pay for this.

    run_job(launch, spec, report, stop_signals, list(torchrun.remarks(flags)))


def _job_spec(flags: dict[str, Any], script: str) -> JobSpec:
    hang_s, busy_s = flags["hang_timeout"], flags["busy_timeout"]
    if hang_s and busy_s and busy_s < hang_s:
        raise click.UsageError(
            f"--busy-timeout ({busy_s:g} s) is shorter than --hang-timeout ({hang_s:g} s), which would give a working "
            "rank less time than an idle one. Raise the first or lower the second."
        )
    job_id = uuid.uuid4().hex[:12]
    stem = script.rpartition(".")[2] if flags["module"] else Path(script).stem
    run_id = "" if flags["rdzv_id"] == "none" or flags["standalone"] else flags["rdzv_id"]
    name = flags["job"] or plain(run_id or f"{stem}-{job_id[:4]}")[-_MAX_NAME:]
    if name != plain(name) or len(name) > _MAX_NAME:
        raise click.UsageError(f"--job: give a name of at most {_MAX_NAME} printable characters.")
    return JobSpec(
        id=job_id,
        name=name,
        nodes=1,
        max_restarts=flags["max_restarts"],
        hang_timeout_s=hang_s,
        busy_timeout_s=busy_s,
        stall_timeout_s=flags["stall_timeout"],
        max_backoff_s=flags["max_backoff"],
        shutdown_timeout_s=flags["shutdown_timeout"],
    )
