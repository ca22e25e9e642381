"""Runs work that may block for ever off the event loop.

Each piece gets a thread of its own. A disk or a driver that hangs would use up a pool, and hold up our exit.
"""

from __future__ import annotations

import asyncio
import concurrent.futures
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

_T = TypeVar("_T")


class AbandonedError(Exception):
    """Nobody waits for this copy any more."""


class Progress:
    """When some threads last moved bytes, and whether they should go on."""

    def __init__(self) -> None:
        self.is_abandoned = False
        self._moved_at = time.monotonic()

    @property
    def still_s(self) -> float:
        return time.monotonic() - self._moved_at

    def note(self) -> None:
        if self.is_abandoned:
            raise AbandonedError
        self._moved_at = time.monotonic()

    def watching(self, pieces: Iterable[memoryview]) -> Iterator[memoryview]:
        for piece in pieces:
            self.note()
            yield piece


def start(work: Callable[[], _T]) -> concurrent.futures.Future[_T]:
    future: concurrent.futures.Future[_T] = concurrent.futures.Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="background", daemon=True).start()
    return future


async def in_thread(work: Callable[[], _T]) -> _T:
    return await asyncio.wrap_future(start(work))


async def each_in_threads(works: Iterable[Callable[[], None]], most: int = 8) -> None:
    """Raises the first error, while the other threads may still run."""
    turns = asyncio.Semaphore(most)

    async def in_turn(work: Callable[[], None]) -> None:
        async with turns:
            await in_thread(work)

    await asyncio.gather(*map(in_turn, works))


def reason(error: Exception) -> str:
    return getattr(error, "strerror", None) or str(error) or type(error).__name__
