"""A process tree that cannot outlive the agent: a command under a reaper."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

_REAPER = Path(__file__).parents[1] / "helpers" / "reaper.py"


class Tree(abc.ABC):
    """A worker's process and its descendants, whoever has started them."""

    def __init__(self, on_change: Callable[[], None]) -> None:
        self.pid = 0  # Of the command, once it is known.
        self.root_pid = 0  # Of the process that its orphans go to.
        self.status: int | None = None  # Its exit status, or minus the signal's number.
        self.status_known = True  # Otherwise `status` is 0.
        self.error = ""  # Why it could not be run.
        self.gone = False  # The whole tree has ended.
        self.visible = True  # The pids are ours to read and to signal.
        self.signalled = False  # Another launcher has told it to stop.
        self.found_by_group = False
        self.on_change = on_change

    @abc.abstractmethod
    def kill(self) -> None: ...

    def signal_group(self, number: int) -> None:
        if self.visible and self.pid and self.status is None:
            with contextlib.suppress(OSError):
                os.killpg(self.pid, number)


class ProcessTree(Tree):
    """A command that we have started: its reaper, and the socket on which that reports."""

    def __init__(
        self,
        command: list[str],
        environment: Mapping[str, str],
        on_change: Callable[[], None],
        *,
        stdin: int | None = None,
        stdout: int | None = None,
        stderr: int | None = None,
        pass_fds: Sequence[int] = (),
    ) -> None:
        super().__init__(on_change)
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", str(_REAPER), str(theirs.fileno()), *command],
                env=environment,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                pass_fds=[theirs.fileno(), *pass_fds],
                start_new_session=True,  # A SIGKILL to our process group must leave it to clean up.
            )
        self.root_pid = self._reaper.pid
        self.follower = asyncio.create_task(self._follow())

    def kill(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    async def _follow(self) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=self._socket)
        with contextlib.suppress(OSError):
            async for line in reader:
                kind, _, value = line.decode().strip().partition(" ")
                if kind == "pid":
                    self.pid = int(value)
                elif kind == "exit":
                    self.status = int(value)
                else:
                    self.error = value
                self.on_change()
        writer.close()
        if self.status is None:  # The reaper was killed, and the kernel has done the same to the command.
            self.signal_group(signal.SIGKILL)
            self.status = -signal.SIGKILL
        while self._reaper.poll() is None:  # It has closed its files, so this is a matter of microseconds.
            await asyncio.sleep(0.001)
        self.gone = True
        self.on_change()


def catches(pid: int, number: int) -> bool:
    """Whether the process has a handler for this signal."""
    with contextlib.suppress(OSError):
        for line in Path(f"/proc/{pid}/status").read_text().splitlines():
            if line.startswith("SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False
