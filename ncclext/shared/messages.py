"""What a worker and its agent say to each other: one JSON object a line, over a unix socket.

The observation types mirror proto/v1/observation.proto field by field, where their meaning is written down.
A worker cannot use the generated classes: it must not load protobuf for a script that has its own.

A sidecar and its trainer are upgraded apart, so either may be the newer one. The `Hello` of each connection names the
versions that the worker speaks. The agent answers a connection for messages with the newest version that both speak,
or else says once in its log that it cannot watch this worker. Until that answer the worker speaks version 1.

Version 1 has no version in its `Hello`, and no answer. Its agents stop watching a worker whose heartbeat or look has a
field or an enum value that they do not know, so `versions.for_version_1` takes those out.
Version 2 adds the version and the answer. Its agents read past fields, enum values and purposes that they do not know.
Version 3 adds the connection for kept state. `keep_messages` has what is said on it.
Version 4 adds the orders about a save under way, the connection for signals, and ranks behind a Python wrapper.

Rules for a change:

1. Never remove or rename a key or an enum value, or change its type or meaning. That goes for the variables, the
   signals and the standby's words too, since an upgrade in place gives a running agent newer workers.
2. You may add a key anywhere without a new version, if both sides work without it. Older peers do not send it and
   do not read it.
3. An older agent reads a new enum value as that enum's first. Add one without a new version only if that is harmless.
4. Raise VERSION if one side must know that the other understands something, such as a new order. Use the new thing
   only once that version is agreed. A worker passes over an order that it does not know, and does not answer it.
5. Raise OLDEST_VERSION only to drop releases on purpose, and say so in docs/companion.md.
6. An exit reporter reads one line, which must be `leave_with`. Send it nothing else.
7. With each release, add what it knows and sends to tests/unit/released. test_protocol.py holds us to those files.
"""

from __future__ import annotations

import signal
from typing import TypedDict

VERSION = 4
OLDEST_VERSION = 1

SOCKET_VARIABLE = "NCCL_SUPERVISOR_SOCKET"
ATTEMPT_VARIABLE = "NCCL_SUPERVISOR_ATTEMPT"  # Set if our agent has started the worker.
RECIPE_VARIABLE = "NCCL_SUPERVISOR_RECIPE"  # Set if the agent wants a recipe: the modules of --preload.
CLAIM_VARIABLE = "NCCL_SUPERVISOR_CLAIM"  # Set by a rank for its descendants. See runtime/lineage.py.
STANDBY_VARIABLE = "NCCL_SUPERVISOR_STANDBY_FD"  # Set in a standby: its socket to the agent.

# These change with every attempt, so a standby goes without them until it is released.
PER_ATTEMPT_VARIABLES = (
    "MASTER_PORT",
    "TORCHELASTIC_RESTART_COUNT",
    "TORCHELASTIC_MAX_RESTARTS",
    "TORCHELASTIC_ERROR_FILE",
    ATTEMPT_VARIABLE,
)
STANDBY_READY = "ready"

# SIGUSR1 and SIGUSR2 are the user's, and libraries take real-time signals from either end of the range.
FENCE_SIGNAL = signal.SIGRTMAX - 9
DUMP_SIGNAL = signal.SIGRTMAX - 8
GATE_SIGNAL = signal.SIGRTMAX - 10

STACKS_FILE = "nccl-supervisor-stacks-{pid}"  # See runtime/outlets.py.

MAX_LINE_BYTES = 2 << 20

# What a connection is for: a worker's messages, faulthandler's raw text, an exit report, kept state, or one byte for
# each signal that the script catches.
PURPOSES = ("messages", "dumps", "witness", "keeping", "signals")
FOR_MESSAGES, FOR_DUMPS, FOR_EXIT_REPORT, FOR_KEEPING, FOR_SIGNALS = PURPOSES


class ScriptLine(TypedDict):
    """One line of Python."""

    file: str
    line: int
    function: str
    source: str


class Frame(ScriptLine, total=False):
    """A line, and the script's own that led to it if it is a library's."""

    script: ScriptLine


class Stack(TypedDict):
    """The frames of one thread, innermost first."""

    thread: str
    frames: list[Frame]


class RankRange(TypedDict):
    """The ranks of `range(start, stop, step)`."""

    start: int
    stop: int
    step: int


class _Replayed(TypedDict, total=False):
    launched: int


class Group(_Replayed):
    """One backend of a process group, as one rank sees it."""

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
    """The shape and type of a tensor that was passed to a collective."""

    sizes: list[int]
    dtype: str


class Collective(TypedDict):
    """One entry of the Flight Recorder, or one batch of them."""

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
    root: int | None
    sends: list[int]
    expects: list[int]


class Call(TypedDict, total=False):
    """The call into torch.distributed that the main thread stands in."""

    kind: str
    name: str
    group: str
    members: list[RankRange]
    peer: int | None
    timeout_s: float


class Error(TypedDict):
    """A Python exception, and whether it is the script's own."""

    type: str
    message: str
    traceback: str
    site: Frame | None
    origin: str
    failed_again: bool


class Heartbeat(TypedDict):
    """The cheap counts and times that a worker sends twice a second."""

    phase: str
    progress: int
    collectives: int
    still_s: float
    seems_waiting: bool
    watched_s: float
    in_collective_s: float
    watchdog_error: str
    error_handling: str
    usual_step_s: float
    in_debugger: bool


class Ending(TypedDict):
    """How the script has ended."""

    status: int | None
    site: Frame | None
    left_groups_open: bool
    threads_running: bool
    in_handler_of: int
    framework_has_groups: bool


class Look(TypedDict):
    """Where a rank is: its line, groups, collectives and errors."""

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
    counters: int
    abandoned: bool
    polls: bool
    blocked_output: str
    limit_s: float | None


class BlindSpot(TypedDict):
    """Process groups that we cannot read, all for one reason."""

    cause: str
    detail: str
    backend: str
    groups: list[str]
    on_gpu: bool


class Mark(TypedDict):
    """As in proto/v1/checks.proto, like the four classes below."""

    seq: int
    snapshot: int


class Exchange(TypedDict):
    """The splits of one all-to-all."""

    seq: int
    sends: list[int]
    expects: list[int]


class Digest(TypedDict):
    """What one rank passed to a range of one group's collectives."""

    group: Group
    of_arguments: bool
    first_seq: int
    values: str  # As base64.
    marks: list[Mark]
    numbering: str
    exchanges: list[Exchange]


class Recalled(TypedDict):
    """One collective of a digest."""

    collective: Collective
    arguments: str


class ParameterSum(TypedDict):
    """The checksum of one parameter in one snapshot."""

    replicas: int
    name: str
    sum: int


class Checks(TypedDict, total=False):
    """New digests, or the answer to a question."""

    digests: list[Digest]
    answers: int
    recalled: Recalled
    may_be_misnumbered: bool
    parameters: list[ParameterSum]
    gpu_uuids: list[str]  # Those on which the worker has a context. The agent asks NVML about them.


class Place(TypedDict):
    """One collective of one group."""

    backend: str
    group: str
    seq: int


class Question(TypedDict, total=False):
    """Its id, and one of the other keys."""

    id: int
    collective: Place
    parameters_of: int
    gpus: bool


class PendingSave(TypedDict):
    """A save that is under way in one of the worker's threads."""

    state: str
    site: Frame | None
    path: str
    in_background: bool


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


class Versions(TypedDict, total=False):
    """The versions of this protocol that a worker speaks."""

    version: int  # The newest. Absent means 1.
    oldest_version: int  # Absent means the same as `version`.


class Hello(Versions):
    """The first line of a connection: who connects, and what for."""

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


class GpuUse(TypedDict, total=False):
    """The part of a recipe that is for --standby=gpu."""

    gpus: list[int]  # Those on which the rank has a context.
    use_gpus: bool  # Added by the agent.


class Advice(TypedDict, total=False):
    """The part of a recipe that is for the user."""

    slow_imports: dict[str, float]  # The seconds spent on each package that --preload could take.


class Recipe(GpuUse, Advice):
    """How to prepare a standby for a rank."""

    steps: list[RecipeStep]
    environment: dict[str, str | None]  # As in a step, once the rank was training.
    sources: list[str]  # If one of these files has changed since `started_at`, the steps may no longer hold.
    started_at: float


class Saves(TypedDict):
    """The checkpoints that the script has been seen to write."""

    since_last_s: float | None


class WorkerMessage(TypedDict, total=False):
    """One line from a worker, with any of these keys."""

    thread_id: int  # The kernel's id of our thread, sent once.
    heartbeat: Heartbeat
    look: Look
    links: Links
    saves: Saves  # Once we watch for them, and after each.
    blind_spots: list[BlindSpot]  # All of them, whenever they change.
    pause_s: float  # How much longer expect_pause lasts.
    warning: str  # Beside `blind_spots` it only repeats them, for an agent that does not know them.
    fenced: bool  # True if an abort is safe and there is something to abort.
    aborted: bool
    recorder: str  # The end of the Flight Recorder, as JSON.
    usage: Usage
    recipe: Recipe
    checks: Checks
    pending_save: PendingSave | None  # Whenever it changes, and as the answer to `tell_of_saves`.
    failed_save: PendingSave  # One in the background has ended with an exception.
    save_returned: bool  # From the saving thread itself, since the process may end before the next poll.


class LookRequest(TypedDict):
    """The id of a look, and how much it is to hold."""

    id: int
    deep: bool
    evidence: bool
    locate: bool


class AgentMessage(TypedDict, total=False):
    """One line from an agent: an order, or the answer to a `Hello`."""

    version: int  # The one that both speak. It comes first, and only to a worker that has named a version.
    look: LookRequest
    question: Question
    fence_within_s: float  # How long a save under way may take.
    tell_of_saves: bool  # From now on promptly, and of the main thread's too.
    hold_saves: bool  # Begin no other.
    give_up_save: bool  # It cannot finish, so the fence need not wait for it.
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
