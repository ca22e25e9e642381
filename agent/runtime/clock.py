"""Time for the agent: a clock that stops while we are suspended, and waits for conditions."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

TICK_S = 0.25


class Clock:
    """Must be read at least every TICK_S. A much longer gap means that nobody was watching, and does not count."""

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._now = 0.0
        self._sleepers: set[asyncio.Future[None]] = set()

    def now(self) -> float:
        read_at = time.monotonic()
        self._now += min(read_at - self._read_at, 2 * TICK_S)
        self._read_at = read_at
        return self._now

    def notify(self) -> None:
        """Something has changed that a condition may depend on."""
        for sleeper in self._sleepers:
            _wake(sleeper)

    async def until(self, condition: Callable[[], bool], timeout_s: float) -> bool:
        deadline = self.now() + timeout_s
        while not condition():
            if (left_s := deadline - self.now()) <= 0:
                return False
            await self._sleep(min(left_s, TICK_S))
        return True

    async def _sleep(self, seconds: float) -> None:
        """Until `notify`, if that comes sooner. `asyncio.wait_for` would take four turns of the loop at every tick."""
        loop = asyncio.get_running_loop()
        sleeper = loop.create_future()
        timer = loop.call_later(seconds, _wake, sleeper)
        self._sleepers.add(sleeper)
        try:
            await sleeper
        finally:
            self._sleepers.remove(sleeper)
            timer.cancel()


def _wake(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.done():
        sleeper.set_result(None)
