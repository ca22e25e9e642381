"""What a worker and its agent say about kept state, on a connection of its own. The rules of `messages` hold here too.

The agent owns the memory, as anonymous files that it passes along with its lines. It knows sizes, steps and checksums,
and never reads the state itself.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any, TypedDict

FIRST_VERSION = 3

# The counter is a file of two doubles: the step, and the usual seconds from one to the next. So a commit sends nothing.
COUNTER_BYTES = 16

# How many files come with each key of a KeepAnswer.
FILES = {"holds": 1, "check": 1, "room": 2, "part": 1}

BLOCK_BYTES = 1 << 16  # In a buffer, each part begins at a multiple of this, and zeros fill the gaps.
MAX_PARTS = 128
MAX_REPLICA_SETS = 32
PART_KINDS = ("PRIVATE", "WEIGHTS", "SHARDS", "OTHER")


class Part(TypedDict):
    """As in proto/v1/keeping.proto."""

    kind: str
    name: str
    size: int
    digest: str


class ReplicaSum(TypedDict):
    """As in proto/v1/keeping.proto."""

    replicas: int
    sum: int


class NotFinite(TypedDict):
    """As in proto/v1/keeping.proto."""

    step: int
    name: str
    first_loss_step: int
    last_loss_step: int


class _Movable(TypedDict, total=False):
    """Workers and agents of earlier releases leave these out."""

    world_size: int
    parts: list[Part]
    replica_sums: list[ReplicaSum]


class Sealed(_Movable):
    """A complete snapshot in one of the rank's two buffers."""

    id: int  # That of the order which asked for it.
    step: int
    size: int
    checksum: int


class _MayBeLast(TypedDict, total=False):
    is_last: bool  # Stay in that commit until the next line.


class Take(_MayBeLast):
    """The order to take a snapshot at the first resumable commit from `step` on."""

    id: int
    step: int
    buffer: int


class PartInFile(TypedDict):
    """Where a part lies in the file that comes with it."""

    digest: str
    offset: int


class Elsewhere(TypedDict, total=False):
    """A snapshot that is not in the rank's own buffers. It has `folder` or `ranks`."""

    id: int
    step: int
    folder: str  # The --keep-dir.
    ranks: list[list[Part]]  # Of a few ranks of a world of another size. A `part` has come for each part that is here.


class Wants(TypedDict):
    """The size that each buffer must have, and the memory that the worker's machine and cgroups have free."""

    size: int
    free: int


class Status(TypedDict, total=False):
    """The worker's fields of `RankKeeping`, in proto/v1/keeping.proto."""

    stage: str
    checked: int
    refusal: str
    refused: int
    restored: bool
    resized: bool
    from_keep_dir: bool
    answered: int
    late: bool
    trouble: str
    first_step: int
    cost_s: float
    not_finite: NotFinite


class KeepNews(TypedDict, total=False):
    """One line from a worker."""

    status: Status  # All of it.
    sealed: Sealed
    wants: Wants  # Answered by `room` or `no_room`.
    unloadable: int  # The snapshot that the script's objects would not take, though it had passed the check.


class KeepAnswer(TypedDict, total=False):
    """One line from an agent, with one of these keys. `others_follow` may come beside either kind of check."""

    holds: bool  # The first line, with the counter. Whether there may be a snapshot to restore.
    wait: bool  # The agent is still fetching one.
    part: PartInFile
    check: Sealed  # With its buffer.
    check_elsewhere: Elsewhere
    others_follow: bool
    restore: int  # The snapshot to load, or 0.
    room: int  # With both buffers: the size of each.
    no_room: str
    take: Take
    go_on: bool  # From the commit of a last snapshot.
    stop: bool


def whole_blocks(size: int) -> int:
    return -(-size // BLOCK_BYTES) * BLOCK_BYTES


def offsets(sizes: Iterable[int]) -> list[int]:
    """Where parts of these sizes begin in a buffer, and where the last one ends."""
    found = [0]
    for size in sizes:
        found.append(found[-1] + whole_blocks(size))
    return found


def checked_part(part: Any) -> Part:
    """Its digest becomes part of a file's name."""
    if part["kind"] not in PART_KINDS or not re.fullmatch("[0-9a-f]{32}", part["digest"]) or int(part["size"]) <= 0:
        raise ValueError("a part's kind, digest or size is malformed")
    return Part(kind=part["kind"], name=str(part["name"]), size=int(part["size"]), digest=part["digest"])
