"""Starts the threads that we add to a worker, so that the script does not notice them."""

from __future__ import annotations

import _thread
import contextlib
import signal
import threading
from collections.abc import Callable

from nccl_supervisor.ncclext.shared.messages import DUMP_SIGNAL

_FAULT_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


def start(work: Callable[[], None]) -> None:
    # The thread inherits this mask. A script that blocks signals to wait for them must not lose one to us.
    previous = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {DUMP_SIGNAL, *_FAULT_SIGNALS})
    try:
        # Not a threading.Thread: a script that joins every thread it can list would wait for ours for ever.
        _thread.start_new_thread(_run, (work,))
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous)


def _run(work: Callable[[], None]) -> None:
    # By this name its CPU time is told from the script's.
    with contextlib.suppress(OSError), open(f"/proc/self/task/{threading.get_native_id()}/comm", "w") as name:
        name.write("nccl-supervisor")
    work()
