"""Tells a main thread that keeps waking to check something from one that only sleeps.

Both stand at the same instruction whenever we look. But the CPU clock of the first moves, and its loop makes a call.
"""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Sequence

from nccl_supervisor.ncclext.observe import source
from nccl_supervisor.ncclext.shared import frames, reading
from nccl_supervisor.ncclext.shared.frames import Step

# A look may catch the thread in its check, which can take a while.
_CHECK_S = 10.0


class Polling:
    """A thread's sleeps since the groups last moved, and whether it has woken from each."""

    def __init__(self, thread: threading.Thread) -> None:
        self._clock = time.pthread_getcpuclockid(thread.ident or 0)
        self._sleeps: dict[tuple[Step, ...], tuple[int, int]] = {}  # The CPU time at the last look, and the wakes.
        self._polled_at: float | None = None

    def forget(self) -> None:
        self._sleeps.clear()
        self._polled_at = None

    def look(self, stack: Sequence[Step], *, settled: bool) -> bool:
        """Whether the thread polls. `settled` says that it has stood at this instruction for a while."""
        now = time.monotonic()
        if stack and _may_poll(stack):
            cpu_ns = time.clock_gettime_ns(self._clock)
            # One that has only just come to its sleep uses the CPU once more, to fall asleep.
            before_ns, wakes = self._sleeps.get(tuple(stack), (cpu_ns, 0 if settled else -1))
            wakes += cpu_ns != before_ns
            self._sleeps[tuple(stack)] = cpu_ns, wakes
            if wakes > 0:
                self._polled_at = now
        return self._polled_at is not None and now - self._polled_at < _CHECK_S


def _may_poll(stack: Sequence[Step]) -> bool:
    library = list(itertools.takewhile(lambda step: frames.in_standard_library(step.code.co_filename), stack))
    if any("/asyncio/" in step.code.co_filename for step in library):
        return True  # The coroutine that sleeps is on no stack.
    if library:
        asleep = all(
            step.code.co_filename.endswith("/threading.py") and step.code.co_name == "wait" for step in library
        )
    else:
        asleep = reading.sleeps(stack[0])
    for step in stack[len(library) :] if asleep else ():
        if (checks := source.loop_checks_something(step.code.co_filename, step.line or 0)) is not None:
            return checks and not frames.in_torch(step.code.co_filename)
    return False
