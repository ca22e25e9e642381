"""One process that holds a job's supervisor and its node's agent. They talk over gRPC, as they would apart."""

from __future__ import annotations

import asyncio
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from nccl_supervisor.agent.console import Console
from nccl_supervisor.agent.launch import Launch
from nccl_supervisor.agent.logs import Logs
from nccl_supervisor.agent.node import Agent
from nccl_supervisor.proto.text import count_text, plain
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec
from nccl_supervisor.supervisor.cli import local_jobs
from nccl_supervisor.supervisor.cli.report_file import ReportFile
from nccl_supervisor.supervisor.server import history
from nccl_supervisor.supervisor.server.saver import Saver
from nccl_supervisor.supervisor.server.service import serving

_WARNINGS = {signal.SIGUSR1, signal.SIGUSR2}
_SAVE_S = 10.0
_READER_S = 3.0


def run_job(
    launch: Launch, spec: JobSpec, report: ReportFile | None, stop_signals: set[signal.Signals], remarks: list[str]
) -> NoReturn:
    stdout, stderr = Console(1), Console(2)
    past = Saver(history.History(history.default_path()).save, stderr.say)
    current = Saver(report.write, stderr.say) if report else None
    loop = asyncio.new_event_loop()
    with local_jobs.job_folder(spec.id) as folder:
        logs = Logs(launch, folder, stdout, stderr)
        agent = Agent(
            launch,
            spec,
            supervisor=local_jobs.address(folder),
            folder=folder,
            logs=logs,
            console=stderr,
            on_report=current.save if current else None,
        )
        _handle_signals(loop, agent, stop_signals)
        for line in [*remarks, _opening(launch, spec, logs)]:
            stderr.say(plain(line))
        status = loop.run_until_complete(_serve(agent, folder, past.save, stderr.say))
    logs.flush(_READER_S)
    for saver in filter(None, (current, past)):
        saver.flush(_SAVE_S)
    stdout.flush(_READER_S)
    stderr.flush(_READER_S)
    os._exit(status)  # A thread that is stuck on a disk or a pipe must not hold up the exit.


async def _serve(agent: Agent, folder: Path, save: Callable[[Report], None], warn: Callable[[str], None]) -> int:
    async with serving(local_jobs.address(folder), save, warn):
        return await agent.run()


def _handle_signals(loop: asyncio.AbstractEventLoop, agent: Agent, chosen: set[signal.Signals]) -> None:
    for number in _WARNINGS:
        loop.add_signal_handler(number, agent.pass_on, number)
    for number in (chosen | {signal.SIGTERM, signal.SIGINT}) - _WARNINGS:
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            loop.add_signal_handler(number, agent.stop, number)


def _opening(launch: Launch, spec: JobSpec, logs: Logs) -> str:
    restarts = f"up to {count_text(spec.max_restarts, 'restart')}" if spec.max_restarts else "no restarts"
    where = f"; logs in {logs.folder}" if logs.kept else ""
    return f"job {spec.name}: starting {count_text(launch.workers, 'rank')}, {restarts}{where}"
