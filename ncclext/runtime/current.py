"""What belongs to the process as a whole: its monitor, if it has one, and the pauses that the script has announced."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from nccl_supervisor.ncclext.runtime.channel import Channel


class ScriptListener(Protocol):
    """The part of the monitor that the script's own threads call. It holds nothing."""

    channel: Channel

    @property
    def fenced(self) -> bool: ...

    @property
    def has_place(self) -> bool: ...

    @property
    def speaks_for_rank(self) -> bool: ...

    def announce_pause(self) -> None: ...

    def note_abandoned(self, error: Exception) -> None: ...


monitor: ScriptListener | None = None  # Set in the process that is attached to an agent.

_pause_deadlines: list[float] = []


@contextlib.contextmanager
def pause(seconds: float) -> Iterator[None]:
    deadline = time.monotonic() + seconds
    _pause_deadlines.append(deadline)
    _announce_pause()
    try:
        yield
    finally:
        _pause_deadlines.remove(deadline)
        _announce_pause()


def pause_left_s() -> float:
    return max(max(_pause_deadlines, default=0) - time.monotonic(), 0)


def _announce_pause() -> None:
    # Sent by the caller, since the block may hold the GIL from its first line.
    if monitor is not None:
        monitor.announce_pause()
