"""One process that holds a node's agent and, on one node of a job, its supervisor. They talk over gRPC even so."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from nccl_supervisor.agent.console import Console
from nccl_supervisor.agent.launch import UNFIT_STATUS, Launch, LaunchError
from nccl_supervisor.agent.logs import Logs
from nccl_supervisor.agent.node import Agent
from nccl_supervisor.proto.text import count_text, plain
from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.proto.v1.supervisor_pb2 import Hello
from nccl_supervisor.supervisor.cli import local_jobs
from nccl_supervisor.supervisor.cli.monitoring import Monitoring
from nccl_supervisor.supervisor.cli.report_file import ReportFile
from nccl_supervisor.supervisor.server import history
from nccl_supervisor.supervisor.server.jobs import Jobs
from nccl_supervisor.supervisor.server.saver import Saver
from nccl_supervisor.supervisor.server.serving import ListenError, Port, serving

_WARNINGS = {signal.SIGUSR1, signal.SIGUSR2}
_SAVE_S = 10.0
_READER_S = 3.0
_LAST_MESSAGES_S = 5.0


@dataclass(frozen=True)
class Setup:
    launch: Launch
    hello: Hello
    report: ReportFile | None
    stop_signals: set[signal.Signals]
    remarks: list[str]
    remote: Endpoint | None = None  # The supervisor, if it is another process.
    pointer: local_jobs.Pointer | None = None  # To that one, for `supervisor status` on this machine.
    port: Port | None = None  # For the other nodes, if it is this process.
    monitoring: Monitoring = field(default_factory=Monitoring)


def run_job(setup: Setup) -> NoReturn:
    stdout, stderr = Console(1), Console(2)
    past = history.History(history.default_path())
    jobs = None if setup.remote else Jobs(past, stderr.say, only=setup.hello.job.name)
    report = Saver(setup.report.write, stderr.say) if setup.report else None
    loop = asyncio.new_event_loop()
    with local_jobs.job_folder(setup.hello.agent_id, setup.pointer) as folder:
        logs = Logs(setup.launch, folder, stdout, stderr)
        agent = Agent(
            setup.launch,
            setup.hello,
            supervisor=setup.remote or Endpoint(local_jobs.address(folder)),
            folder=folder,
            logs=logs,
            console=stderr,
            on_report=report.save if report else lambda _: None,
        )
        _handle_signals(loop, agent, setup.stop_signals)
        opening = [plain(line) for line in (*setup.remarks, _opening(setup, logs))]
        status = loop.run_until_complete(_serve(agent, jobs, folder, setup, opening, stderr))
    logs.flush(_READER_S)
    for saver in filter(None, (report, jobs.saver if jobs else None)):
        saver.flush(_SAVE_S)
    stdout.flush(_READER_S)
    stderr.flush(_READER_S)
    os._exit(status)  # A thread that is stuck on a disk, a pipe or a driver must not hold up the exit.


async def _serve(agent: Agent, jobs: Jobs | None, folder: Path, setup: Setup, opening: list[str], log: Console) -> int:
    if not await agent.is_fit():
        return UNFIT_STATUS
    async with contextlib.AsyncExitStack() as stack:
        try:
            await stack.enter_async_context(setup.monitoring.running(jobs, log.say))
            if jobs:
                await stack.enter_async_context(
                    serving(jobs, local_jobs.address(folder), setup.port, grace_s=_LAST_MESSAGES_S)
                )
        except ListenError as error:
            raise LaunchError(str(error)) from None
        for line in opening:
            log.say(line)
        return await agent.run()


def _handle_signals(loop: asyncio.AbstractEventLoop, agent: Agent, chosen: set[signal.Signals]) -> None:
    for number in _WARNINGS:
        loop.add_signal_handler(number, agent.pass_on, number)
    for number in (chosen | {signal.SIGTERM, signal.SIGINT}) - _WARNINGS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            loop.add_signal_handler(number, agent.stop, number)


def _opening(setup: Setup, logs: Logs) -> str:
    spec = setup.hello.job
    parts = [f"job {spec.name}: starting {count_text(setup.launch.workers, 'rank')}"]
    if spec.max_nodes > 1:
        at_least = f"{spec.min_nodes} to " if spec.min_nodes < spec.max_nodes else ""
        parts[0] += f" on each of {at_least}{spec.max_nodes} nodes"
    parts[0] += f", up to {count_text(spec.max_restarts, 'restart')}" if spec.max_restarts else ", no restarts"
    if setup.remote or setup.port:
        parts.append(f"supervisor at {setup.remote.target}" if setup.remote else "this node hosts the supervisor")
    if logs.kept:
        parts.append(f"logs in {logs.folder}")
    return "; ".join(parts)
