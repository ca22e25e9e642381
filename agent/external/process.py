"""A worker that another launcher has started. We are not its parent, and may not even share its pid namespace.

Its exit status comes from its exit reporter if it has one, and otherwise from the kernel, if we are in time.
"""

from __future__ import annotations

import asyncio
import contextlib
import fcntl
import json
import os
import struct
from collections.abc import Callable

import psutil

from nccl_supervisor.agent.workers.listener import Connection
from nccl_supervisor.agent.workers.process import Tree
from nccl_supervisor.ncclext.shared import presence, procfs
from nccl_supervisor.ncclext.shared.messages import ExitReport, ExternalWorker

_FIRST_POLL_S = 0.002
_POLL_S = 0.25
_LAUNCHERS_POLL_S = 0.3
_PF_EXITING = 0x4
# struct pidfd_info, of Linux 6.15 and later: a mask comes first and the exit code last.
_PIDFD_INFO = struct.Struct("Q52xi")
_PIDFD_GET_INFO = 0xC040FF0B
_PIDFD_INFO_EXIT = 0x8


class ExternalTree(Tree):
    """An external worker's process: whether we may signal it, how it has ended, and what its launcher is to be told."""

    def __init__(self, pid: int, facts: ExternalWorker, socket: str, on_change: Callable[[], None]) -> None:
        super().__init__(on_change)
        self._reporter = facts["witness"]  # The pid of its exit reporter, or 0.
        self.pid, self.root_pid = pid, self._reporter or pid
        self.visible = bool(facts["identity"]) and procfs.identity(pid) == facts["identity"] and _may_signal(pid)
        self.exits_with_0 = False  # Its script had returned, so the launcher is told that it succeeded.
        self.ends_last = False  # torchrun calls the first failure that it sees the root cause.
        self.found_by_group = not self._reporter
        self.ask_to_kill_itself: Callable[[], None] = lambda: None
        self._facts = facts
        self._socket = socket
        self._released = asyncio.Event()
        self._follower: asyncio.Task[None] | None = None
        self._pidfd: int | None = None
        with contextlib.suppress(OSError, AttributeError):
            self._pidfd = os.pidfd_open(pid) if self.visible and not self._reporter else None

    @property
    def present(self) -> bool:
        """Its launcher has yet to see it end."""
        return presence.is_present(self._socket, self._facts["key"])

    def kill(self) -> None:
        self._released.set()
        if self.gone:
            return
        if not self._is_ours():
            self.ask_to_kill_itself()
            return
        with contextlib.suppress(psutil.Error):
            worker = psutil.Process(self.pid)
            for process in [worker, *worker.children(recursive=True)]:
                with contextlib.suppress(psutil.Error):
                    process.kill()

    def follow(self) -> None:
        """Call when a connection has closed, or none is open: the process may be ending."""
        if self._follower:
            self._follower.cancel()
        self._follower = asyncio.create_task(self._follow())

    async def read_exit_report(self, connection: Connection) -> None:
        report: ExitReport = json.loads(await connection.read_line() or b"{}")  # It may have been killed.
        self.signalled |= bool(report.get("signalled"))
        if "status" not in report:
            self.on_change()
            return
        self._end(int(report["status"]))
        # The exit reporter keeps the failure from the launcher until we answer, or until it has waited long enough.
        waits = [asyncio.create_task(self._released.wait()), asyncio.create_task(connection.read())]
        try:
            await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            await asyncio.sleep(_LAUNCHERS_POLL_S if self.ends_last else 0)
            connection.send({"leave_with": 0 if self.exits_with_0 else report["status"]})
        finally:
            for task in waits:
                task.cancel()
            await asyncio.wait(waits)

    def _is_ours(self) -> bool:
        """The pid still means this worker."""
        return self.visible and procfs.identity(self.pid) == self._facts["identity"]

    async def _follow(self) -> None:
        status, pause_s = None, _FIRST_POLL_S
        while True:
            exiting, running = self._state()
            status = status if exiting is None else exiting
            if not (running or self.present):
                break
            await asyncio.sleep(pause_s)
            pause_s = min(pause_s * 1.5, _POLL_S)
        if self._reporter:
            await asyncio.sleep(_POLL_S)  # Its report may still be on the way.
        self._end(self._status_after_reaping() if status is None else status)

    def _state(self) -> tuple[int | None, bool]:
        """The exit status if the kernel shows one, and whether the process is still there."""
        with contextlib.suppress(OSError, KeyError):
            if self._is_ours():
                fields = procfs.stat(self.pid)
                status = os.waitstatus_to_exitcode(int(fields[52])) if int(fields[9]) & _PF_EXITING else None
                # A dying process shows 0 to a reader without privileges, so that proves nothing.
                return status or None, fields[3] != "Z" or int(fields[20]) > 1
        return None, False

    def _status_after_reaping(self) -> int | None:
        with contextlib.suppress(OSError):
            if self._pidfd is not None:
                info = fcntl.ioctl(self._pidfd, _PIDFD_GET_INFO, _PIDFD_INFO.pack(_PIDFD_INFO_EXIT, 0))
                known, code = _PIDFD_INFO.unpack(info)
                return os.waitstatus_to_exitcode(code) if known & _PIDFD_INFO_EXIT else None
        return None

    def _end(self, status: int | None) -> None:
        if not self.gone:
            self.status, self.status_known, self.gone = status or 0, status is not None, True
            if self._pidfd is not None:
                os.close(self._pidfd)
                self._pidfd = None
            self.on_change()


def _may_signal(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError:
        return False
    return True
