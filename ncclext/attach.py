"""Attaches this process to its node's agent."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import threading
from typing import TYPE_CHECKING

from nccl_supervisor.ncclext.backends import c10d
from nccl_supervisor.ncclext.monitor import Monitor
from nccl_supervisor.ncclext.runtime import current
from nccl_supervisor.ncclext.runtime.channel import Channel
from nccl_supervisor.ncclext.shared import presence, procfs
from nccl_supervisor.ncclext.shared.messages import ATTEMPT_VARIABLE, DUMP_SIGNAL, FOR_MESSAGES, Hello

if TYPE_CHECKING:
    from nccl_supervisor.ncclext.standby.recipe import RecipeRecorder


def as_launched(socket: str, recorder: RecipeRecorder | None) -> None:
    place, attempt = _given_place(), int(os.environ[ATTEMPT_VARIABLE])
    channel = Channel(socket)
    channel.connect(
        {"purpose": FOR_MESSAGES, "rank": place[0], "pid": os.getpid(), "attempt": attempt, "escorted": None}
    )
    _watch(Monitor(channel, place, recorder=recorder))


def beside_torchrun(socket: str) -> None:
    from nccl_supervisor.ncclext.runtime import exit_reporter

    place, key, parent = _given_place(), presence.enter(socket), os.getpid()
    exit_reporter.fork(socket, lambda worker: _external_hello(place, worker, key, reporter=parent))
    hello = _external_hello(place, os.getpid(), key, reporter=parent)  # Now, before the script changes the variables.
    _watch(Monitor(Channel(socket), place, introduce=lambda _: hello))


def once_it_has_a_group(socket: str, dumps_fd: int | None = None) -> None:
    key = presence.enter(socket)
    if threading.current_thread() is not threading.main_thread():
        return
    channel = Channel(socket, dumps_fd)
    monitor = Monitor(channel, None, introduce=lambda place: _external_hello(place, os.getpid(), key, reporter=0))
    _watch(monitor)
    parent = os.getpid()

    def in_child() -> None:
        """A launcher may fork its ranks. A rank forks its DataLoader workers, maybe before we know that it is one."""
        if os.getppid() == parent and monitor.place is None and not c10d.has_default_group():
            with contextlib.suppress(OSError):
                once_it_has_a_group(socket, channel.dumps_fd)

    os.register_at_fork(after_in_child=in_child)


def _given_place() -> tuple[int, int]:
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def _external_hello(place: tuple[int, int], pid: int, key: int, *, reporter: int) -> Hello:
    def number(name: str) -> int:
        text = os.environ.get(name, "")
        return min(int(text), 10**9) if text.isdecimal() else 0

    return {
        "purpose": FOR_MESSAGES,
        "rank": place[0],
        "pid": pid,
        "attempt": None,
        "escorted": {
            "key": key,
            "world_size": place[1],
            "store_port": number("MASTER_PORT"),
            "restarts": number("TORCHELASTIC_RESTART_COUNT"),
            "max_restarts": number("TORCHELASTIC_MAX_RESTARTS"),
            "witness": reporter,
            "identity": procfs.identity(pid),
        },
    }


def _watch(monitor: Monitor) -> None:
    # faulthandler needs no GIL, so it names the line of a segfault and of a thread that never lets go.
    dumps = monitor.channel.dumps_fd
    faulthandler.register(DUMP_SIGNAL, dumps, all_threads=True)
    if not faulthandler.is_enabled():
        faulthandler.enable(dumps, all_threads=True)

    def detach() -> None:
        """A forked child, such as a DataLoader worker, is not the rank and must not speak for it."""
        if current.monitor is monitor:
            current.monitor = None
            monitor.channel.close()
            monitor.channel.discard_dumps()

    os.register_at_fork(after_in_child=detach)
    atexit.register(monitor.close)  # The first to be registered, so the last to run.
    current.monitor = monitor
    monitor.start()
