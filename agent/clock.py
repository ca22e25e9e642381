"""Time for the agent: a clock that stops while we are suspended, and waits for conditions."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import Callable

TICK_S = 0.25


class Clock:
    """Must be read at least every TICK_S. A much longer gap means that nobody was watching, and does not count."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._now = 0.0
        self._changed = asyncio.Event()

    def now(self) -> float:
        read_at = time.monotonic()
        self._now += min(read_at - self._read_at, 2 * TICK_S)
        self._read_at = read_at
        return self._now

    def notify(self) -> None:
        """Something has changed that a condition may depend on."""
        self._changed.set()
        self._changed = asyncio.Event()

    async def until(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        deadline = self.now() + timeout_s
        while not condition():
            if (left_s := deadline - self.now()) <= 0:
                return False
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), min(left_s, TICK_S))
        return True
