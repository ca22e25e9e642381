"""Reads from a stack whether a save goes on in the background, and what it waits for. Stacks are innermost first."""

from __future__ import annotations

import dis
import functools
import itertools
from collections.abc import Sequence
from types import CodeType

from nccl_supervisor.ncclext.shared import frames, reading
from nccl_supervisor.ncclext.shared.frames import Place

STILL_S = 1.0  # A save that stays so long in one call into torch.distributed waits for its peers.

_WAITS_FOR_WORK = {
    ("queue.py", "get"),
    ("queues.py", "get"),
    ("connection.py", "recv"),
    ("threading.py", "wait"),
    ("base_events.py", "run_until_complete"),
    ("runners.py", "run"),
}
_PICKLING = ("_object_to_tensor", "_tensor_to_object")


@functools.lru_cache(maxsize=4096)
def is_a_save(code: CodeType) -> bool:
    """A function that never returns is the loop of a thread that saves now and then."""
    if not reading.in_save([(code.co_filename, 0, code.co_name)]):
        return False
    return any(instruction.opname.startswith("RETURN") for instruction in dis.get_instructions(code))


def is_saving(stack: Sequence[Place]) -> bool:
    """For a thread or a process on the side. One that is only named for saving may be waiting for its next task."""
    if reading.in_library_save(stack):
        return True
    called = list(itertools.takewhile(lambda place: frames.in_standard_library(place[0]), stack))
    is_idle = bool(called) and (called[-1][0].rpartition("/")[2], called[-1][2]) in _WAITS_FOR_WORK
    return reading.in_save(stack) and not is_idle


def is_in_collective(stack: Sequence[Place]) -> bool:
    return frames.in_c10d(stack[0][0]) and stack[0][2] not in _PICKLING


def waits_for_process(stack: Sequence[Place]) -> bool:
    """As the thread does that has handed a save to the process of `torch.distributed.checkpoint`."""
    return stack[0][0].endswith("/multiprocessing/connection.py")


def is_booting(stack: Sequence[Place]) -> bool:
    """A child of `multiprocessing` that is still importing, so nobody can tell yet what it is for."""
    functions = {function for file, _, function in stack if "/multiprocessing/" in file}
    return "spawn_main" in functions and "_bootstrap" not in functions
