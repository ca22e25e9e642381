"""One process that holds a node's agent and, on one node of a job, its supervisor. They talk over gRPC even so."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import Collection
from pathlib import Path
from typing import NoReturn

from nccl_supervisor.agent.launched.launch import UNFIT_STATUS, LaunchError
from nccl_supervisor.agent.launched.logs import Logs
from nccl_supervisor.agent.runtime.agent import Agent, Surroundings
from nccl_supervisor.agent.runtime.console import Console
from nccl_supervisor.proto.redaction import Secrets
from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.supervisor.cli.client import local_jobs
from nccl_supervisor.supervisor.cli.flags import log_level
from nccl_supervisor.supervisor.cli.flags.job_flags import Setup
from nccl_supervisor.supervisor.cli.launch.own_log import OwnLog
from nccl_supervisor.supervisor.server.jobs import Jobs
from nccl_supervisor.supervisor.server.serving import ListenError, serving
from nccl_supervisor.supervisor.server.storage import history
from nccl_supervisor.supervisor.server.storage.saver import Saver

_WARNINGS = {signal.SIGUSR1, signal.SIGUSR2}
_SAVE_S = 10.0
_READER_S = 3.0
_LAST_MESSAGES_S = 5.0
_BRIEFLY_S = 0.5
# A thread writes the report during a restart. By default it would keep the loop waiting 5 ms at every system call.
_SWITCH_S = 0.0005


class Launcher:
    """Inside its `with` block the process has a folder, by which `supervisor status` finds it."""

    def __init__(self, setup: Setup) -> None:
        self.stdout, self.stderr = Console(1), Console(2)
        log_level.write_to(self.stderr.say)
        self._setup = setup
        self._past = history.History(history.default_folder())
        self._jobs = None if setup.remote else Jobs(self._past, self.stderr.say, only=setup.hello.job.name)
        self._report = Saver(setup.report.write, self.stderr.say) if setup.report else None
        self._folder = local_jobs.JobFolder(setup.hello.agent_id, setup.pointer)
        self._secrets = _secrets(setup)
        self._own_log: OwnLog | None = None

    def __enter__(self) -> Launcher:
        folder = self._folder.__enter__().path
        self.surroundings = Surroundings(
            supervisor=self._setup.remote or Endpoint(local_jobs.address(folder)),
            folder=folder,
            dumps_folder=self._past.path.with_name("recorder"),
            console=self.stderr,
            on_report=self._report.save if self._report else lambda _: None,
            keeping=self._setup.keeping,
            command=["supervisor", *sys.argv[1:]],
            secrets=self._secrets,
        )
        return self

    def __exit__(self, *_: object) -> None:
        self._folder.__exit__()

    def keep_log_in(self, folder: Path) -> None:
        try:
            self._own_log = OwnLog(folder, self._secrets)
            self.stderr.on_say = self._own_log.write
        except OSError as error:
            self.stderr.say(plain(f"cannot write our own log in {folder}: {error.strerror}. Training goes on."))

    def run(self, agent: Agent, stop_signals: Collection[signal.Signals], opening: list[str]) -> int:
        sys.setswitchinterval(_SWITCH_S)
        loop = asyncio.new_event_loop()
        for number in _WARNINGS:
            loop.add_signal_handler(number, agent.pass_on, number)
        for number in {*stop_signals, signal.SIGTERM, signal.SIGINT} - _WARNINGS:
            under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
            if not under_nohup:
                loop.add_signal_handler(number, agent.stop, number)
        return loop.run_until_complete(self._serve(agent, opening))

    def exit(self, status: int, logs: Logs | None = None) -> NoReturn:
        if self._report:
            self._report.flush(_SAVE_S)
        if self._jobs:
            self._jobs.saver.flush(_SAVE_S)
        if logs:
            signals = [status - 128] if status > 128 else []
            for number in (signal.SIGTERM, signal.SIGINT):
                signal.signal(number, lambda received, _: signals.append(received))
            logs.flush(_READER_S, is_hurried=lambda: bool(signals))
        if self._own_log:
            self._own_log.flush(_READER_S)
        self.stdout.flush(_READER_S)
        self.stderr.flush(_READER_S)
        os._exit(status)  # A thread that is stuck on a disk, a pipe or a driver must not hold up the exit.

    async def _serve(self, agent: Agent, opening: list[str]) -> int:
        if not await agent.is_fit():
            return UNFIT_STATUS
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(asyncio.create_task(self._folder.keep_in_place(self.stderr.say_once)).cancel)
            try:
                await stack.enter_async_context(self._setup.monitoring.running(self._jobs, self.stderr.say))
                if self._jobs:
                    address = local_jobs.address(self.surroundings.folder)
                    # The other nodes of an escorted job may train on, and then their streams never end.
                    grace_s = _BRIEFLY_S if self._setup.hello.job.escorted else _LAST_MESSAGES_S
                    await stack.enter_async_context(serving(self._jobs, address, self._setup.port, grace_s=grace_s))
            except ListenError as error:
                raise LaunchError(str(error)) from None
            for line in opening:
                self.stderr.say(plain(line))
            return await agent.run()


def _secrets(setup: Setup) -> Secrets:
    tokens = (each.token for each in (setup.remote, setup.port, setup.monitoring) if each)
    secrets = Secrets([*tokens, setup.monitoring.webhook])
    secrets.learn_environment(os.environ)
    secrets.learn_command(sys.argv[1:])
    return secrets
