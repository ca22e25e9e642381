"""Attaches this process to its node's agent."""

from __future__ import annotations

import atexit
import contextlib
import faulthandler
import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING

from nccl_supervisor.ncclext.backends import c10d
from nccl_supervisor.ncclext.monitor import Monitor
from nccl_supervisor.ncclext.runtime import current, outlets
from nccl_supervisor.ncclext.runtime.channel import Channel
from nccl_supervisor.ncclext.runtime.lineage import Claim, Lineage
from nccl_supervisor.ncclext.shared import presence, procfs
from nccl_supervisor.ncclext.shared.messages import ATTEMPT_VARIABLE, FOR_MESSAGES, Hello

if TYPE_CHECKING:
    from nccl_supervisor.ncclext.standby.recipe import RecipeRecorder


def as_launched(socket: str, recorder: RecipeRecorder | None) -> None:
    place, attempt = _given_place(), int(os.environ[ATTEMPT_VARIABLE])
    hello: Hello = {"purpose": FOR_MESSAGES, "rank": place[0], "pid": os.getpid(), "attempt": attempt, "escorted": None}
    channel, lineage = Channel(socket), Lineage(Claim(socket, hello, place[1]))
    channel.connect(hello)
    _watch_rank(Monitor(channel, place, recorder=recorder, lineage=lineage), lineage)


def beside_torchrun(socket: str) -> None:
    from nccl_supervisor.ncclext.runtime import exit_reporter

    place, key, parent = _given_place(), presence.enter(socket), os.getpid()
    exit_reporter.fork(socket, lambda worker: _external_hello(place, worker, key, reporter=parent))
    hello = _external_hello(place, os.getpid(), key, reporter=parent)  # Now, before the script changes the variables.
    as_claimed(Claim(socket, hello, place[1]))


def as_claimed(claim: Claim, above: Claim | None = None) -> None:
    lineage = Lineage(claim, above)
    _watch_rank(Monitor(Channel(claim.socket), claim.place, introduce=lambda _: claim.hello, lineage=lineage), lineage)


def below(above: Claim) -> None:
    """This process descends from a rank's first Python, which may be a mere wrapper."""
    if threading.current_thread() is threading.main_thread():
        claim = above.for_process(os.getpid())
        if claim.hello["escorted"]:  # An older agent would take the two processes for one.
            claim.hello["oldest_version"] = 4
        as_claimed(claim, above)


def once_it_has_a_group(socket: str) -> None:
    key = presence.enter(socket)
    if threading.current_thread() is not threading.main_thread():
        return
    channel = Channel(socket)
    monitor = Monitor(channel, None, introduce=lambda place: _external_hello(place, os.getpid(), key, reporter=0))
    _watch(monitor)
    _in_children_forked_before_a_group(monitor, lambda: once_it_has_a_group(socket))


def _watch_rank(monitor: Monitor, lineage: Lineage) -> None:
    _watch(monitor)
    os.register_at_fork(before=lambda: lineage.poll() if current.monitor is monitor else None)
    _in_children_forked_before_a_group(monitor, lambda: below(lineage.claim))


def _in_children_forked_before_a_group(monitor: Monitor, attach: Callable[[], None]) -> None:
    """A launcher or a wrapper may fork its ranks. A rank forks its DataLoader workers, maybe before we know of it."""
    parent = os.getpid()

    def in_child() -> None:
        if os.getppid() == parent and not monitor.has_had_group and not c10d.has_default_group():
            with contextlib.suppress(OSError):
                attach()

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
    dumps = outlets.stacks().fd
    if not faulthandler.is_enabled():
        faulthandler.enable(dumps, all_threads=True)
    outlets.tell_of_signals()

    def detach() -> None:
        """A forked child, such as a DataLoader worker, is not the rank and must not speak for it."""
        if current.monitor is monitor:
            current.monitor = None
            monitor.channel.close()

    os.register_at_fork(after_in_child=detach)
    atexit.register(monitor.close)  # The first to be registered, so the last to run.
    current.monitor = monitor
    monitor.start()
