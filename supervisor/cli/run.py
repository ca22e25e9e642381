"""`supervisor run`: its flags and their checks."""

from __future__ import annotations

import dataclasses
import signal
import socket
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import click

from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.transport import MAX_NAME
from nccl_supervisor.proto.v1.supervisor_pb2 import Hello, JobSpec
from nccl_supervisor.supervisor.cli import addresses, local_jobs, monitoring, rendezvous, torchrun, trust, values
from nccl_supervisor.supervisor.cli.report_file import ReportFile
from nccl_supervisor.supervisor.cli.values import Duration, our_flag

OUR_FLAGS = [
    our_flag("job", "The job's name. By default --rdzv-id, or the script's name.", metavar="NAME"),
    our_flag("hang-timeout", "How long an idle rank may keep others waiting.  [default: 60s]", type=Duration()),
    our_flag("busy-timeout", "The same for a working rank.  [default: just under the group's]", type=Duration()),
    our_flag("stall-timeout", "How long all ranks may be idle while none waits.  [default: off]", type=Duration()),
    our_flag(
        "node-timeout", "How long a lost node may keep others waiting.  [default: 30s]", type=Duration(), default=30
    ),
    our_flag(
        "max-backoff",
        "The longest pause between attempts that keep failing.  [default: 30s]",
        type=Duration(allow_zero=True),
        default=30,
    ),
    our_flag("report", "Keep the job's state and incidents in this file, as JSON.", metavar="FILE"),
    *trust.CLIENT_FLAGS,
    *trust.SERVER_FLAGS,
    *monitoring.FLAGS,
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
    meeting = rendezvous.plan(flags)
    spec = _job_spec(flags, script, meeting)
    stop_signals = values.signals(flags["signals_to_handle"])
    report = ReportFile.checked(flags["report"]) if flags["report"] else None
    launch = torchrun.launch(flags, meeting, script, arguments)
    hello = Hello(
        job=spec,
        agent_id=uuid.uuid4().hex[:12],
        node=socket.gethostname(),
        workers=launch.workers,
        wants_report=report is not None,
        node_rank=meeting.node_rank,
    )

    # The other commands should not pay for these.
    from nccl_supervisor.supervisor.cli.launcher import Setup, run_job
    from nccl_supervisor.supervisor.server.serving import Port

    setup = Setup(launch, hello, report, stop_signals, [*torchrun.remarks(flags), *meeting.remarks])
    if meeting.supervisor:
        endpoint = trust.endpoint(str(meeting.supervisor), flags, create_token=True)
        certificate = trust.key_and_chain(flags)
        # A node that is told to use TLS, and has no certificate, must not serve without.
        listen = addresses.listen_address(meeting.supervisor) if certificate or not flags["tls_ca"] else None
        if listen and addresses.claim(listen):
            setup = dataclasses.replace(setup, port=Port(str(listen), endpoint.token, certificate))
        else:
            pointer = local_jobs.Pointer(
                endpoint.target, spec.name, *map(_absolute, (flags["token_file"], flags["tls_ca"]))
            )
            setup = dataclasses.replace(setup, remote=endpoint, pointer=pointer)
    hello.hosts_supervisor = setup.remote is None
    run_job(dataclasses.replace(setup, monitoring=monitoring.Monitoring.checked(flags)))


def _absolute(path: str | None) -> str | None:
    return path and str(Path(path).absolute())


def _job_spec(flags: Mapping[str, Any], script: str, meeting: rendezvous.Meeting) -> JobSpec:
    hang_s, busy_s = flags["hang_timeout"], flags["busy_timeout"]
    if hang_s and busy_s and busy_s < hang_s:
        raise click.UsageError(
            f"--busy-timeout ({busy_s:g} s) is shorter than --hang-timeout ({hang_s:g} s), which would give a working "
            "rank less time than an idle one. Raise the first or lower the second."
        )
    job_id = uuid.uuid4().hex[:12]
    stem = script.rpartition(".")[2] if flags["module"] else Path(script).stem
    run_id = "" if flags["rdzv_id"] == "none" or flags["standalone"] else flags["rdzv_id"]
    if meeting.max_nodes > 1 and flags["supervisor"] and not (flags["job"] or run_id):
        raise click.UsageError(
            "a supervisor tells the nodes of a job by its name. Give them all the same --job or --rdzv-id."
        )
    # The nodes of a job must come to the same name, whatever each of them runs.
    made_up = (
        f"job-{meeting.supervisor.port}" if meeting.supervisor and meeting.max_nodes > 1 else f"{stem}-{job_id[:4]}"
    )
    name = flags["job"] or plain(run_id or made_up)[-MAX_NAME:]
    if name != plain(name) or len(name) > MAX_NAME:
        raise click.UsageError(f"--job: give a name of at most {MAX_NAME} printable characters.")
    return JobSpec(
        id=job_id,
        name=name,
        min_nodes=meeting.min_nodes,
        max_nodes=meeting.max_nodes,
        join_timeout_s=meeting.join_timeout_s,
        last_call_s=meeting.last_call_s,
        max_restarts=flags["max_restarts"],
        hang_timeout_s=hang_s,
        busy_timeout_s=busy_s,
        stall_timeout_s=flags["stall_timeout"],
        node_timeout_s=flags["node_timeout"],
        max_backoff_s=flags["max_backoff"],
        shutdown_timeout_s=flags["shutdown_timeout"],
    )
