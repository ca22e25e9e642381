"""Stands between torchrun and a worker, because only a parent learns how a process has ended.

The process that torchrun started forks before the script's first line. The child goes on as the worker. The parent, the
exit reporter, tells the agent of torchrun's signals and of the worker's exit status, and then ends in the same way.
After a failure it first gives the agent a moment: torchrun would end the other ranks, and the evidence with them.
"""

from __future__ import annotations

import contextlib
import ctypes
import json
import os
import resource
import signal
from collections.abc import Callable
from typing import NoReturn

from nccl_supervisor.ncclext.runtime.channel import connect
from nccl_supervisor.ncclext.shared import procfs
from nccl_supervisor.ncclext.shared.messages import FOR_EXIT_REPORT, ExitReport, Hello
from nccl_supervisor.ncclext.shared.timeouts import EXIT_HELD_S

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


def fork(socket: str, hello_of: Callable[[int], Hello]) -> None:
    """Returns in the child alone. `hello_of` takes the worker's pid."""
    prctl, launcher = ctypes.CDLL(None).prctl, os.getppid()
    mask = signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals())
    try:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1), 0, 0, 0)
        if worker := os.fork():
            _follow_worker(socket, hello_of(worker), launcher)
        os.setsid()  # As torchrun's workers have. Its signals then come once, through the exit reporter.
        prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL), 0, 0, 0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _follow_worker(socket: str, hello: Hello, launcher: int) -> NoReturn:
    status = 1
    try:
        hello["purpose"], signalled = FOR_EXIT_REPORT, False
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        while (ended := _reap(hello["pid"])) is None:
            sent = signal.sigwaitinfo(signal.valid_signals())
            if sent.si_signo in (signal.SIGCHLD, signal.SIGPIPE):
                continue
            if sent.si_pid == launcher:
                signalled = True
                _send(socket, hello, {"signalled": True}, wait=False)
            _pass_on(sent, hello["pid"], launcher)
        status = ended
        if status and not signalled:
            _kill_orphans(hello["pid"])
        status = _send(socket, hello, {"signalled": signalled, "status": status}, wait=bool(status) and not signalled)
    finally:
        _end_with(status)


def _pass_on(sent: signal.struct_siginfo, worker: int, launcher: int) -> None:
    with contextlib.suppress(OSError):
        if sent.si_pid == worker:  # It means its parent.
            os.kill(launcher, sent.si_signo)
        elif sent.si_pid == launcher and os.getpgid(worker) == worker:
            os.killpg(worker, sent.si_signo)
        else:
            os.kill(worker, sent.si_signo)


def _reap(worker: int) -> int | None:
    while (died := os.waitpid(-1, os.WNOHANG))[0]:
        if died[0] == worker:
            return os.waitstatus_to_exitcode(died[1])
    return None


def _kill_orphans(worker: int) -> None:
    """They may hold the GPU that the next attempt needs. One in a session of its own was meant to live on."""
    if os.readlink("/proc/self") == str(os.getpid()):  # Otherwise /proc numbers the processes of another namespace.
        for pid in procfs.tree(os.getpid(), procfs.children())[1:]:
            with contextlib.suppress(OSError):
                if os.getsid(pid) == worker:
                    os.kill(pid, signal.SIGKILL)


def _send(socket: str, hello: Hello, report: ExitReport, *, wait: bool) -> int:
    """Returns the status to end with."""
    with contextlib.suppress(OSError, ValueError, KeyError), connect(socket, hello) as connection:
        connection.sendall(json.dumps(report).encode() + b"\n")
        if wait:
            connection.settimeout(EXIT_HELD_S)
            return int(json.loads(connection.recv(256))["leave_with"])
    return report.get("status", 0)


def _end_with(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The worker's core file must not be replaced by ours.
        with contextlib.suppress(OSError):
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
    os._exit(status & 0xFF)
