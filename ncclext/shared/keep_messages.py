"""What a worker and its agent say about kept state, on a connection of its own. The rules of `messages` hold here too.

The agent owns the memory, as anonymous files that it passes along with its lines. It knows sizes, steps and checksums,
and never reads the state itself.
"""

from __future__ import annotations

from typing import TypedDict

FIRST_VERSION = 3

# The counter is a file of two doubles: the step, and the usual seconds from one to the next. So a commit sends nothing.
COUNTER_BYTES = 16

# How many files come with each key of a KeepAnswer.
FILES = {"holds": 1, "check": 1, "room": 2}


class Sealed(TypedDict):
    """A complete snapshot in one of the rank's two buffers."""

    id: int  # That of the order which asked for it.
    step: int
    size: int
    checksum: int


class Take(TypedDict):
    """The order to take a snapshot at the first resumable commit from `step` on."""

    id: int
    step: int
    buffer: int


class Wants(TypedDict):
    """The size that each buffer must have, and the memory that the worker's machine and cgroups have free."""

    size: int
    free: int


class Status(TypedDict, total=False):
    """The worker's fields of `RankKeeping`, in proto/v1/keeping.proto."""

    stage: str
    checked: int
    refusal: str
    restored: bool
    answered: int
    late: bool
    trouble: str
    first_step: int
    cost_s: float


class KeepNews(TypedDict, total=False):
    """One line from a worker."""

    status: Status  # All of it.
    sealed: Sealed
    wants: Wants  # Answered by `room` or `no_room`.
    unloadable: int  # The snapshot that the script's objects would not take, though it had passed the check.


class KeepAnswer(TypedDict, total=False):
    """One line from an agent, with one of these keys."""

    holds: bool  # The first line, with the counter. Whether there is a snapshot that may be restored.
    check: Sealed  # With its buffer.
    restore: int  # The snapshot to load, or 0.
    room: int  # With both buffers: the size of each.
    no_room: str
    take: Take
    stop: bool
