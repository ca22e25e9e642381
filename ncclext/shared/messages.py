"""What a worker and its agent say to each other: one JSON object a line, over a unix socket.

The observation types mirror proto/v1/observation.proto field by field, where their meaning is written down.
A worker cannot use the generated classes: it must not load protobuf for a script that has its own.
"""

from __future__ import annotations

import signal
from typing import TypedDict

SOCKET_VARIABLE = "NCCL_SUPERVISOR_SOCKET"
ATTEMPT_VARIABLE = "NCCL_SUPERVISOR_ATTEMPT"  # Set if our agent has started the worker.
RECIPE_VARIABLE = "NCCL_SUPERVISOR_RECIPE"  # Set if the agent wants a recipe: the modules of --preload.
STANDBY_VARIABLE = "NCCL_SUPERVISOR_STANDBY_FD"  # Set in a standby: its socket to the agent.

# These change with every attempt, so a standby goes without them until it is released.
PER_ATTEMPT_VARIABLES = ("MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE", ATTEMPT_VARIABLE)
STANDBY_READY = "ready"

# SIGUSR1 and SIGUSR2 are the user's, and libraries take real-time signals from either end of the range.
FENCE_SIGNAL = signal.SIGRTMAX - 9
DUMP_SIGNAL = signal.SIGRTMAX - 8

MAX_LINE_BYTES = 2 << 20

# What a connection is for: a worker's messages, faulthandler's raw text, or an exit report.
PURPOSES = FOR_MESSAGES, FOR_DUMPS, FOR_EXIT_REPORT = "messages", "dumps", "witness"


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


class BlindSpot(TypedDict):
    cause: str
    detail: str
    backend: str
    groups: list[str]
    on_gpu: bool


class Links(TypedDict):
    """How a rank's NCCL reaches its peers."""

    ras_address: str  # Where its RAS service listens, or empty.
    retry_s: float  # See `RankObservation.link_retry_s`.


class ExternalWorker(TypedDict):
    """What an agent must be told of a worker that another launcher has started."""

    key: int  # Tells it from every other process. It holds the byte of this number in the presence file.
    world_size: int
    store_port: int
    restarts: int
    max_restarts: int
    witness: int  # The pid of its exit reporter, or 0.
    identity: str  # See `procfs.identity`.


class Hello(TypedDict):
    """The first line of a connection."""

    purpose: str  # One of PURPOSES.
    rank: int
    pid: int
    attempt: int | None
    escorted: ExternalWorker | None  # None if our agent has started it.


class ExitReport(TypedDict, total=False):
    """An exit reporter's second line: what has happened to its worker."""

    signalled: bool  # The launcher has signalled the worker.
    status: int  # Its exit status, or minus the signal's number. The agent answers with `leave_with`.


class Usage(TypedDict):
    """Running totals of a process tree."""

    cpu_s: float
    disk_bytes: int
    in_disk_wait: bool
    sockets: list[int]  # Inodes.


class RecipeStep(TypedDict):
    """Modules that a rank imported in one and the same state."""

    modules: list[str]
    environment: dict[str, str | None]  # How it differed from that at the rank's start.
    path: list[str]
    folder: str


class Recipe(TypedDict):
    """How to prepare a standby for a rank."""

    steps: list[RecipeStep]
    environment: dict[str, str | None]  # As in a step, once the rank was training.
    sources: list[str]  # If one of these files has changed since `started_at`, the steps may no longer hold.
    started_at: float


class WorkerMessage(TypedDict, total=False):
    """An older agent ignores a key that is new here, but gives up on a heartbeat or a look with one."""

    thread_id: int  # The kernel's id of our thread, sent once.
    heartbeat: Heartbeat
    look: Look
    links: Links
    blind_spots: list[BlindSpot]  # All of them, whenever they change.
    pause_s: float  # How much longer expect_pause lasts.
    warning: str
    fenced: bool  # True if an abort is safe and there is something to abort.
    aborted: bool
    recorder: str  # The end of the Flight Recorder, as JSON.
    usage: Usage
    recipe: Recipe


class LookRequest(TypedDict):
    id: int
    deep: bool
    evidence: bool
    locate: bool


class AgentMessage(TypedDict, total=False):
    look: LookRequest
    fence_within_s: float  # How long a save under way may take.
    abort: bool
    # For a worker whose processes the agent cannot see:
    measure: bool
    die: bool
    leave_with: int  # For an exit reporter: the status to end with.


def news(phase: object, seems_waiting: bool, watchdog_error: str, collectives: int) -> object:
    """The part of a heartbeat that is passed on at once when it changes."""
    return phase, seems_waiting, watchdog_error, collectives > 0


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
