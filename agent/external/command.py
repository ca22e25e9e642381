"""One run of a companion's command."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import threading
from collections.abc import Callable, Mapping

from nccl_supervisor.agent.launched.launch import LaunchError
from nccl_supervisor.ncclext.shared import procfs

# A terminal sends these to a whole process group.
_FROM_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
_KILL_EVERY_S = 0.05


class Command:
    """Its process, which leads a session of its own, so that it gets each signal once: from us."""

    def __init__(self, words: list[str], environment: Mapping[str, str], on_end: Callable[[], None]) -> None:
        try:
            # A scheduler may have given us descriptors that are meant for it.
            process = subprocess.Popen(words, env=environment, start_new_session=True, close_fds=False)
        except OSError as error:
            raise LaunchError(f"cannot run {words[0]}: {error.strerror}") from None
        self.pid = process.pid
        self.status: int | None = None  # Or minus the signal's number.
        loop = asyncio.get_running_loop()

        def note_end(status: int) -> None:
            self.status = status
            on_end()

        def wait() -> None:
            loop.call_soon_threadsafe(note_end, process.wait())

        threading.Thread(target=wait, name="command", daemon=True).start()

    @property
    def shell_status(self) -> int:
        status = self.status or 0
        return 128 - status if status < 0 else status

    def signal(self, number: int) -> None:
        if self.status is None:
            with contextlib.suppress(OSError):
                (os.killpg if number in _FROM_TERMINAL else os.kill)(self.pid, number)

    def signal_group(self, number: int) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self.pid, number)

    async def kill_session(self) -> None:
        """Returns once nothing is left that could hold a GPU or a port. One in another session was meant to live on."""
        while pids := await asyncio.to_thread(self._session):
            for pid in pids:
                with contextlib.suppress(OSError):
                    os.kill(pid, signal.SIGKILL)
            await asyncio.sleep(_KILL_EVERY_S)

    def _session(self) -> list[int]:
        members = []
        for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
            with contextlib.suppress(OSError):
                fields = procfs.stat(pid)
                if int(fields[6]) == self.pid and (fields[3] != "Z" or int(fields[20]) > 1):
                    os.kill(pid, 0)  # Another user's, as under sudo, is not ours to wait for.
                    members.append(pid)
        return members
