"""Parses the stacks that faulthandler writes."""

from __future__ import annotations

import re
import signal
from typing import NamedTuple

from nccl_supervisor.agent.workers.decoding import decode
from nccl_supervisor.ncclext.shared import frames
from nccl_supervisor.ncclext.shared.frames import Place
from nccl_supervisor.proto.v1.observation_pb2 import Frame, Stack

_THREAD = re.compile(r"(Current thread|Thread) (0x[0-9a-f]+)")
_FRAME = re.compile(r'  File "(.*)", line (\d+|\?+) in (.*)')
_FATAL_SIGNALS = {
    b"Segmentation fault": signal.SIGSEGV,
    b"Aborted": signal.SIGABRT,
    b"Bus error": signal.SIGBUS,
    b"Illegal instruction": signal.SIGILL,
    b"Floating": signal.SIGFPE,
}


class Dump(NamedTuple):
    """The stacks of one dump, the line to show a user, and the main thread's frames."""

    stacks: list[Stack]
    site: Frame | None
    main: list[Place]
    died_in_native_thread: bool = False


def parse(text: str, *, with_source: bool) -> Dump:
    """With the source it reads files, so it belongs on a thread."""
    threads: dict[str, list[Place]] = {}
    fatal, faulted = "Fatal Python error" in text, None
    places: list[Place] = []
    for line in text.splitlines():
        if thread := _THREAD.match(line):
            places = threads[thread[2]] = []
            if thread[1] == "Current thread" and fatal:
                faulted = places
        elif frame := _FRAME.match(line):
            places.append((frame[1], int(frame[2]) if frame[2].isdigit() else 0, frame[3]))
    if not threads:
        return Dump([], None, [])
    _, main = threads.popitem()  # The oldest thread comes last.
    others = [(name, stack) for name, stack in threads.items() if not any(map(_is_ours, stack))]
    describe = frames.describe if with_source else frames.describe_without_source
    stacks = [
        Stack(
            thread=name, frames=[decode(Frame, describe(*at)) for at in frames.without_ours(stack)[: frames.MAX_FRAMES]]
        )
        for name, stack in [("main", main), *others][: frames.MAX_THREADS]
    ]
    site = frames.site(faulted or main, describe)
    return Dump(stacks, decode(Frame, site) if site else None, main, died_in_native_thread=fatal and faulted is None)


def fatal_signal(text: bytes) -> int:
    """The signal that the dump was written for, or 0."""
    return next((number for name, number in _FATAL_SIGNALS.items() if b"Fatal Python error: " + name in text), 0)


def _is_ours(place: Place) -> bool:
    return place[0].endswith(("/ncclext/monitor.py", frames.OUR_THREADS))
