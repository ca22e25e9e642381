"""Where this process writes its stacks and the signals that it catches. Neither needs the GIL, or a thread of ours.

While the process is connected to its agent, both go there. Otherwise the stacks go to a file in memory that is named
after the pid. The agent finds that in /proc, and so can see whether a rank's child is saving.
"""

from __future__ import annotations

import faulthandler
import functools
import os
import signal

from nccl_supervisor.ncclext.runtime.fixed_descriptor import FixedDescriptor
from nccl_supervisor.ncclext.shared import memfd
from nccl_supervisor.ncclext.shared.messages import DUMP_SIGNAL, STACKS_FILE


@functools.cache
def stacks() -> FixedDescriptor:
    outlet = FixedDescriptor(_open_stacks_file)
    faulthandler.register(DUMP_SIGNAL, outlet.fd, all_threads=True)
    return outlet


@functools.cache
def signals() -> FixedDescriptor:
    return FixedDescriptor(_open_nowhere)


def tell_of_signals() -> None:
    """Must run on the main thread. Python then writes the number of each signal that a handler catches.

    There is one such descriptor for a process, and an event loop may have it or take it.
    """
    if (previous := signal.set_wakeup_fd(signals().fd, warn_on_full_buffer=False)) not in (-1, signals().fd):
        signal.set_wakeup_fd(previous)


def _open_stacks_file() -> int:
    try:
        return memfd.create(STACKS_FILE.format(pid=os.getpid()))
    except OSError:  # Some sandboxes have no such files.
        return _open_nowhere()


def _open_nowhere() -> int:
    return os.open(os.devnull, os.O_WRONLY | os.O_NONBLOCK)
