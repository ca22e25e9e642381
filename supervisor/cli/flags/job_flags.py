"""The flags that `run` and `agent` share, and what follows from them: the job's settings, and who supervises it."""

from __future__ import annotations

import signal
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.timeouts import DEFAULT_NODE_TIMEOUT_S
from nccl_supervisor.proto.transport import MAX_NAME, Endpoint, new_id
from nccl_supervisor.proto.v1.supervisor_pb2 import Hello, JobSpec
from nccl_supervisor.supervisor.cli.client import local_jobs
from nccl_supervisor.supervisor.cli.flags import keeping, log_level, monitoring, trust
from nccl_supervisor.supervisor.cli.flags.values import Duration, Word, our_flag
from nccl_supervisor.supervisor.cli.launch import addresses
from nccl_supervisor.supervisor.cli.launch.addresses import HostPort
from nccl_supervisor.supervisor.cli.launch.report_file import ReportFile

if TYPE_CHECKING:
    from nccl_supervisor.agent.keeping.node import KeepSettings
    from nccl_supervisor.supervisor.server.serving import Port

FLAGS = [
    our_flag(
        "job",
        "The job's name. By default it is --rdzv-id, or else the script's name plus 4 hex digits. "
        "A job that we launch on several nodes gets job-PORT instead, and a sidecar gets its machine's name.",
        metavar="NAME",
    ),
    our_flag("hang-timeout", "How long an idle rank may keep others waiting.  [default: 60s]", type=Duration()),
    our_flag("busy-timeout", "The same for a working rank.  [default: just under the group's]", type=Duration()),
    our_flag(
        "stall-timeout",
        "How long all ranks may be idle while none waits.  [default: off]",
        type=Duration(can_be_off=True),
    ),
    our_flag(
        "node-timeout",
        "How long a lost node may keep others waiting.  [default: 30s]",
        type=Duration(),
        default=DEFAULT_NODE_TIMEOUT_S,
    ),
    our_flag(
        "on-bad-numbers",
        "What to do when the replicas of a script that calls keep() differ, or its weights are NaN or infinite.",
        type=Word("report", "restart", "fail"),
        default="report",
        show_default=True,
    ),
    our_flag(
        "on-wrong-collective",
        "What to do when ranks have called different collectives, and those returned without an error.",
        type=Word("report", "restart", "fail"),
        default="restart",
        show_default=True,
    ),
    *keeping.FLAGS,
    our_flag("report", "Keep the job's state and incidents in this file, as JSON.", metavar="FILE"),
    *trust.CLIENT_FLAGS,
    *trust.SERVER_FLAGS,
    *monitoring.FLAGS,
    log_level.FLAG,
]


@dataclass
class Setup:
    """All that the flags of `run` or `agent` say about the job, and where its supervisor is."""

    hello: Hello
    report: ReportFile | None
    monitoring: monitoring.Monitoring
    keeping: KeepSettings
    remote: Endpoint | None = None  # The supervisor, if it is another process.
    pointer: local_jobs.Pointer | None = None  # To that one, for `supervisor status` on this machine.
    port: Port | None = None  # For the other nodes, if it is this process.

    @property
    def whereabouts(self) -> list[str]:
        """For the opening line."""
        if self.remote:
            return [f"supervisor at {self.remote.target}"]
        return ["this node hosts the supervisor"] if self.port else []


def survive_warnings() -> None:
    """A scheduler's warning must not kill us while we start up. A handler, unlike SIG_IGN, is not inherited."""
    for number in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)


def job_spec(flags: Mapping[str, Any], job_id: str, default_name: str, script: str) -> JobSpec:
    hang_s, busy_s = flags["hang_timeout"], flags["busy_timeout"]
    if hang_s and busy_s and busy_s < hang_s:
        raise click.UsageError(
            f"--busy-timeout ({busy_s:g} s) is shorter than --hang-timeout ({hang_s:g} s), which would give a working "
            "rank less time than an idle one. Raise the first or lower the second."
        )
    name = flags["job"] or plain(default_name)[-MAX_NAME:]
    if name != plain(name) or len(name) > MAX_NAME:
        raise click.UsageError(f"--job: give a name of at most {MAX_NAME} printable characters.")
    return JobSpec(
        id=job_id,
        name=name,
        script=plain(script)[-MAX_NAME:],
        hang_timeout_s=hang_s,
        busy_timeout_s=busy_s,
        stall_timeout_s=flags["stall_timeout"],
        node_timeout_s=flags["node_timeout"],
        on_bad_numbers=flags["on_bad_numbers"].upper(),
        on_wrong_collective=flags["on_wrong_collective"].upper(),
        shutdown_timeout_s=flags["shutdown_timeout"],
        keep_every_s=(flags["keep_every"] or keeping.DEFAULT_KEEP_EVERY_S) if flags["keep_dir"] else None,
    )


def setup(flags: Mapping[str, Any], spec: JobSpec, supervisor: HostPort | None, owner: str) -> Setup:
    """This node hosts the supervisor if there is no address, or if that is this machine's and is free."""
    from nccl_supervisor.supervisor.server.serving import Port  # The other commands should not pay for gRPC.

    report = ReportFile.checked(flags["report"]) if flags["report"] else None
    hello = Hello(job=spec, agent_id=new_id(), node=socket.gethostname(), wants_report=report is not None)
    watching = monitoring.Monitoring.checked(flags)
    endpoint = trust.endpoint(str(supervisor), flags, create_token=True) if supervisor else None
    made = Setup(hello, report, watching, keeping.settings(flags, owner, supervisor, endpoint))
    if supervisor and endpoint:
        certificate = trust.key_and_chain(flags)
        # A node that is told to use TLS, and has no certificate, must not serve without.
        listen = addresses.listen_address(supervisor) if certificate or not flags["tls_ca"] else None
        if listen and addresses.claim(listen):
            made.port = Port(str(listen), endpoint.token, certificate)
        else:
            files = (path and str(Path(path).absolute()) for path in (flags["token_file"], flags["tls_ca"]))
            made.remote, made.pointer = endpoint, local_jobs.Pointer(endpoint.target, spec.name, *files)
    hello.hosts_supervisor = made.remote is None
    return made
