"""What a thread's wait is for, and how long it may last, where the names on its line do not tell.

This reads the locals of the standard library's frames, and never those of the script's.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
import select
import socket
import stat
from types import FrameType

from nccl_supervisor.ncclext.observe import source
from nccl_supervisor.ncclext.shared import frames, reading
from nccl_supervisor.ncclext.shared.messages import Call

_TAKES_A_TIMEOUT = re.compile(r"/(threading|queue|subprocess)\.py$|/concurrent/futures/|/multiprocessing/")
_MAX_LIMIT_S = 1e9  # JSON has no infinity.
_GLOO_TIMEOUT_S = 1800.0
_OUTPUTS = {1: "stdout", 2: "stderr"}


def awaits_a_socket(frame: FrameType | None) -> bool:
    """Whether the thread with this innermost frame is in an event loop, or a selector, that watches a socket."""
    if frame is None:
        return False
    if not frame.f_code.co_filename.endswith("/selectors.py"):
        return reading.runs_a_native_event_loop(frames.steps(frame)[0])
    with contextlib.suppress(Exception):  # The thread may wake and change the selector while we read it.
        keys = list(frame.f_locals["self"].get_map().values())
        if frame.f_back and "/asyncio/" in frame.f_back.f_code.co_filename:
            return sum(stat.S_ISSOCK(os.fstat(key.fd).st_mode) for key in keys) > 1  # One is for waking the loop.
        return any(isinstance(key.fileobj, socket.socket) for key in keys)
    return False


def limit_s(frame: FrameType | None, call: Call | None) -> float | None:
    """The timeout that the script has given to this wait. 0 if there is one whose length we cannot read."""
    stack = frames.walk(frame)
    if not stack:
        return None
    if call and call["kind"] == "COLLECTIVE" and (timeout_s := call.get("timeout_s")):
        # `monitored_barrier` fills in Gloo's default, which is no choice of the script's.
        caller = next((each for each in stack if not frames.in_torch(each.f_code.co_filename)), stack[0])
        is_chosen = timeout_s != _GLOO_TIMEOUT_S or _given_timeout_s(caller, call["name"], 1) is not None
        return timeout_s if is_chosen else None
    # A wait for another process ends in a selector. So does an event loop's, whose timeout is only its next timer.
    callers = stack[1:] if stack[0].f_code.co_filename.endswith("/selectors.py") else stack
    if library := list(itertools.takewhile(lambda each: _TAKES_A_TIMEOUT.search(each.f_code.co_filename), callers)):
        timeout = (
            library[-1].f_locals.get("timeout") if frames.in_standard_library(library[-1].f_code.co_filename) else 0
        )
        return min(timeout, _MAX_LIMIT_S) if isinstance(timeout, int | float) and timeout > 0 else None
    step = frames.steps(frame)[0]
    if reading.waits_on_handle(step):
        return _given_timeout_s(stack[0], "wait", int(reading.waits_on_store(step)))
    return None


def blocked_output(frame: frames.Step) -> str:
    """The streams that take no more, if this innermost frame may be writing to one."""
    if not reading.writes_output(frame):
        return ""
    streams = select.poll()
    for fd in _OUTPUTS:
        streams.register(fd, select.POLLOUT)
    ready = dict(streams.poll(0))  # A closed one is among these too.
    return " and ".join(name for fd, name in _OUTPUTS.items() if fd not in ready)


def _given_timeout_s(frame: FrameType, function: str, position: int) -> float | None:
    file = frame.f_code.co_filename
    return None if frames.in_torch(file) else source.timeout_s(file, frame.f_lineno or 0, function, position)
