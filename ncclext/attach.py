"""Attaches this process to its node's agent, before the script's first line."""

from __future__ import annotations

import atexit
import faulthandler
import os
import socket

from nccl_supervisor.ncclext import api
from nccl_supervisor.ncclext.channel import Channel, connect
from nccl_supervisor.ncclext.messages import ATTEMPT_VARIABLE, DUMP_SIGNAL, SOCKET_VARIABLE, Hello
from nccl_supervisor.ncclext.monitor import Monitor


def attach() -> None:
    path = os.environ[SOCKET_VARIABLE]
    rank, attempt = int(os.environ["RANK"]), int(os.environ[ATTEMPT_VARIABLE])
    hello: Hello = {"rank": rank, "attempt": attempt, "pid": os.getpid(), "for_dumps": False}
    channel = Channel(connect(path, hello))
    dumps = connect(path, {**hello, "for_dumps": True})
    dumps.setblocking(True)  # faulthandler writes a few bytes at a time and never tries twice.
    monitor = Monitor(channel, rank, int(os.environ["WORLD_SIZE"]))

    # faulthandler needs no GIL, so it names the line of a segfault and of a thread that never lets go.
    faulthandler.register(DUMP_SIGNAL, dumps, all_threads=True)
    if not faulthandler.is_enabled():
        faulthandler.enable(dumps, all_threads=True)

    def close() -> None:
        if api.monitor is monitor:
            monitor.close()

    os.register_at_fork(after_in_child=lambda: _go_dormant(channel, dumps))
    atexit.register(close)  # The first to be registered, so the last to run.
    api.monitor = monitor
    monitor.start()


def _go_dormant(channel: Channel, dumps: socket.socket) -> None:
    """A forked child, such as a DataLoader worker, is not the rank and must not speak for it."""
    if api.monitor is not None:
        api.monitor = None
        channel.close()
        # faulthandler keeps the number, which must not come to mean one of the child's own files.
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), dumps.fileno(), inheritable=False)
