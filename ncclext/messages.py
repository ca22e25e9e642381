"""What a worker and its agent say to each other: one JSON object a line, over a unix socket.

The observation types mirror proto/v1/observation.proto field by field, where their meaning is written down.
A worker cannot use the generated classes: it must not load protobuf for a script that has its own.
"""

from __future__ import annotations

import signal
from typing import TypedDict

SOCKET_VARIABLE = "NCCL_SUPERVISOR_SOCKET"
ATTEMPT_VARIABLE = "NCCL_SUPERVISOR_ATTEMPT"

# SIGUSR1 and SIGUSR2 are the user's, and libraries take real-time signals from either end of the range.
FENCE_SIGNAL = signal.SIGRTMAX - 9
DUMP_SIGNAL = signal.SIGRTMAX - 8

MAX_LINE_BYTES = 2 << 20


class Frame(TypedDict):
    file: str
    line: int
    function: str
    source: str


class Stack(TypedDict):
    thread: str
    frames: list[Frame]


class RankRange(TypedDict):
    start: int
    stop: int
    step: int


class Group(TypedDict):
    backend: str
    name: str
    description: str
    members: list[RankRange]
    creation: int
    created_at: float
    timeout_s: float
    issued: int
    destroyed: bool


class Tensor(TypedDict):
    sizes: list[int]
    dtype: str


class Collective(TypedDict):
    backend: str
    group: str
    seq: int
    op: str
    inputs: list[Tensor]
    outputs: list[Tensor]
    state: str
    duration_ms: float | None
    sends_to: list[int]
    receives_from: list[int]
    issued_at: float
    site: Frame | None
    issued_by: Frame | None


class Call(TypedDict, total=False):
    kind: str
    name: str
    group: str
    members: list[RankRange]
    peer: int | None
    timeout_s: float


class Error(TypedDict):
    type: str
    message: str
    traceback: str
    site: Frame | None
    origin: str
    failed_again: bool


class Heartbeat(TypedDict):
    phase: str
    progress: int
    collectives: int
    still_s: float
    seems_waiting: bool
    watched_s: float
    in_collective_s: float
    watchdog_error: str
    error_handling: str


class Ending(TypedDict):
    status: int | None
    site: Frame | None
    left_groups_open: bool
    threads_running: bool


class Look(TypedDict):
    id: int
    parked_s: float
    blocked: str
    doing: str
    site: Frame | None
    call: Call | None
    groups: list[Group]
    collectives: list[Collective]
    stale: bool
    stacks: list[Stack]
    error: Error | None
    handling: Error | None
    ending: Ending | None
    abandoned: bool


class Hello(TypedDict):
    """The first line of a connection. A worker opens two: one for messages, one for faulthandler's raw text."""

    rank: int
    attempt: int
    pid: int
    for_dumps: bool


class WorkerMessage(TypedDict, total=False):
    thread_id: int  # The kernel's id of our thread, sent once.
    heartbeat: Heartbeat
    look: Look
    pause_s: float  # How much longer expect_pause lasts.
    warning: str
    fenced: bool  # True if an abort is safe and there is something to abort.
    aborted: bool


class LookRequest(TypedDict):
    id: int
    deep: bool
    evidence: bool
    locate: bool


class AgentMessage(TypedDict, total=False):
    look: LookRequest
    fence_within_s: float  # How long a save under way may take.
    abort: bool


def rank_ranges(ranks: list[int]) -> list[RankRange]:
    """Pack ranks into ranges. The groups of a device mesh are evenly spaced, so each takes one."""
    ranges: list[RankRange] = []
    for rank in sorted(ranks):
        last = ranges[-1] if ranges else None
        if last and last["stop"] - last["start"] == 1:
            last["step"], last["stop"] = rank - last["start"], rank + 1
        elif last and rank == last["stop"] - 1 + last["step"]:
            last["stop"] = rank + 1
        else:
            ranges.append({"start": rank, "stop": rank + 1, "step": 1})
    return ranges


def clip(text: str, limit: int) -> str:
    """Bound text from a script, and make it valid UTF-8. Both ends are kept: a traceback ends with its point."""
    if len(text) > limit:
        text = f"{text[: limit // 2]} ... {text[-(limit // 2) :]}"
    return text.encode(errors="backslashreplace").decode()
