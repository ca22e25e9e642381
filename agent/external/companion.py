"""The agent of `supervisor agent -- COMMAND`. The command runs as it would without us, and goes on if we die."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Mapping

from nccl_supervisor.agent.core.events import MustLeave
from nccl_supervisor.agent.core.state import Stage
from nccl_supervisor.agent.external.agent import ExternalAgent
from nccl_supervisor.agent.launched.environment import companion_environment
from nccl_supervisor.agent.launched.launch import LaunchError
from nccl_supervisor.agent.runtime.agent import Surroundings
from nccl_supervisor.agent.runtime.attempt import Attempt
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb

# A terminal sends these to a whole process group.
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)


class Companion(ExternalAgent):
    """Also holds the command's process, and the signal that stopped it."""

    def __init__(
        self, command: list[str], environment: Mapping[str, str], hello: pb.Hello, surroundings: Surroundings
    ) -> None:
        socket = surroundings.folder / "workers.sock"
        super().__init__(socket, hello, surroundings)
        self._command = command
        self._environment = companion_environment(environment, socket)
        self._process: subprocess.Popen[bytes] | None = None
        self._stopped_by = 0
        self._stopping: asyncio.Task[None] | None = None

    async def run(self) -> int:
        self._arrivals.listener.listen()
        if self._stopped_by:
            return 128 + self._stopped_by
        try:
            # In a session of its own, so that it gets each signal once: from us. A scheduler may have given us
            # descriptors that are meant for it.
            process = subprocess.Popen(self._command, env=self._environment, start_new_session=True, close_fds=False)
        except OSError as error:
            raise LaunchError(f"cannot run {self._command[0]}: {error.strerror}") from None
        self._process = process
        loop, ended = asyncio.get_running_loop(), asyncio.Event()

        def wait() -> None:
            process.wait()
            loop.call_soon_threadsafe(self._command_ended, process.returncode, ended)

        threading.Thread(target=wait, name="command", daemon=True).start()
        try:
            await self._serve_job()
        except Exception as error:
            self._console.say(f"stopped watching after an error of our own; training goes on: {error!r}")
        self._arrivals.listener.close()
        await ended.wait()
        return _shell_status(process.returncode)

    def stop(self, number: int) -> None:
        self._stopped_by = number
        for member in self._members or self._offered:
            member.tree.signalled = True
        self._observe()
        if self._stopping or not self._attempt or self._state.stage != Stage.RUNNING:
            self.pass_on(number)  # A second signal cuts short the time to save.
        else:
            self._stopping = asyncio.create_task(self._stop_after_saves(number, self._attempt))

    def pass_on(self, number: int) -> None:
        if self._process and self._process.returncode is None:
            with contextlib.suppress(OSError):
                (os.killpg if number in _FROM_TERMINAL else os.kill)(self._process.pid, number)

    def _tick(self, now: float) -> None:
        super()._tick(now)
        if self._surroundings.folder.exists():  # If it has been removed and made again, it lacks the socket.
            with contextlib.suppress(OSError):
                self._arrivals.listener.listen()

    async def _stop_after_saves(self, number: int, attempt: Attempt) -> None:
        """The launcher hands the signal on, and a worker without a handler would die in the middle of its save."""
        deadline = self._clock.now() + self._job.shutdown_timeout_s
        try:
            if not any(rank.has_handler(number) for rank in self._ranks) and await attempt.saves.find():
                await attempt.saves.finish(deadline, to_hold=self._ranks)
                attempt.saves.note_cut()
        finally:
            self.pass_on(number)

    def _command_ended(self, status: int, ended: asyncio.Event) -> None:
        if self._process and self._stopped_by == signal.SIGTERM == -status:
            with contextlib.suppress(OSError):  # A shell script dies of it, and would leave its launcher training.
                os.killpg(self._process.pid, signal.SIGTERM)
        self._handle(MustLeave(pb.Leaving(signal=self._stopped_by, exit_status=_shell_status(status))))
        ended.set()

    def _printed_here(self, rank: int) -> bool:
        return any(member.rank.number == rank for member in self._members)


def _shell_status(status: int) -> int:
    return 128 - status if status < 0 else status
