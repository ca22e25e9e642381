"""How a worker and an agent of different releases understand each other. The rules are at the top of `messages`."""

from __future__ import annotations

from typing import Any, cast

from nccl_supervisor.ncclext.shared.messages import OLDEST_VERSION, VERSION, BlindSpot, Hello, WorkerMessage

# What a reader knows of a message. For each field: None for a plain value, an enum's names, or another shape.
Shape = dict[str, "frozenset[str] | Shape | None"]


class VersionError(ValueError):
    """A worker and this agent have no version in common. The text says which each of them speaks."""


def agree(hello: Hello) -> int:
    """For an agent: the newest version that both it and this worker speak."""
    newest = hello.get("version", 1)
    oldest = hello.get("oldest_version", newest)
    if type(newest) is not int or type(oldest) is not int:
        raise TypeError("its version is not a whole number")
    if (common := min(newest, VERSION)) < max(oldest, OLDEST_VERSION):
        raise VersionError(
            f"their ncclext speaks {_span(oldest, newest)} of the worker protocol, "
            f"and this agent speaks {_span(OLDEST_VERSION, VERSION)}"
        )
    return common


def only_known(value: Any, shape: Shape) -> Any:
    """A message, or a list of them, without the fields and enum values that its reader does not know."""
    if isinstance(value, list):
        return [only_known(each, shape) for each in value]
    if not isinstance(value, dict):
        return value
    kept = {}
    for name, field in value.items():
        known = shape.get(name, frozenset())
        if isinstance(known, dict):
            kept[name] = only_known(field, known)
        elif known is None or (isinstance(field, str) and field in known):
            kept[name] = field
    return kept


def for_version_1(message: WorkerMessage) -> WorkerMessage:
    """Those agents pass over a key of the message itself, but give up on anything new inside these three."""
    older = {key: only_known(part, _VERSION_1[key]) if key in _VERSION_1 else part for key, part in message.items()}
    if spots := message.get("blind_spots"):
        older["warning"] = _warning_of(spots)  # The first release knows no blind spots, and would say nothing.
    return cast(WorkerMessage, older)


def _span(oldest: int, newest: int) -> str:
    return f"version {newest}" if oldest == newest else f"versions {oldest} to {newest}"


def _warning_of(spots: list[BlindSpot]) -> str:
    parts = ((spot["cause"].lower().replace("_", " "), spot["backend"], spot["detail"]) for spot in spots)
    reasons = "; ".join(": ".join(filter(None, each)) for each in parts)
    return f"some process groups cannot be read ({reasons}), so their hangs and mismatches may not be seen"


def _shape(plain: str, **others: str | Shape) -> Shape:
    """The names of the plain fields, and for each other field its enum's names or its shape."""
    known = {name: frozenset(each.split()) if isinstance(each, str) else each for name, each in others.items()}
    return {**dict.fromkeys(plain.split()), **known}


# What the agents of version 1 know. They are released, so this never changes.
_FRAME = _shape("file line function source")
_RANKS = _shape("start stop step")
_TENSOR = _shape("sizes dtype")
_ERROR = _shape("type message traceback failed_again", site=_FRAME, origin="OWN CONNECTION TIMEOUT")
_VERSION_1 = {
    "heartbeat": _shape(
        "progress collectives still_s seems_waiting watched_s in_collective_s watchdog_error error_handling",
        phase="STARTING TRAINING DESTROYED ENDED",
    ),
    "look": _shape(
        "id parked_s stale abandoned",
        blocked="NO MAYBE YES",
        doing="OTHER LOADING_DATA SAVING NETWORK_CALL GPU_SYNC SLEEPING DEBUGGING",
        site=_FRAME,
        call=_shape(
            "name group peer timeout_s", kind="COLLECTIVE INIT NEW_GROUP DESTROY SEND RECV STORE HANDLE", members=_RANKS
        ),
        groups=_shape("backend name description creation created_at timeout_s issued destroyed", members=_RANKS),
        collectives=_shape(
            "backend group seq op duration_ms sends_to receives_from issued_at",
            inputs=_TENSOR,
            outputs=_TENSOR,
            state="UNKNOWN QUEUED CONNECTING RUNNING FINISHED",
            site=_FRAME,
            issued_by=_FRAME,
        ),
        stacks=_shape("thread", frames=_FRAME),
        error=_ERROR,
        handling=_ERROR,
        ending=_shape("status left_groups_open threads_running", site=_FRAME),
    ),
    "blind_spots": _shape(
        "detail backend groups on_gpu",
        cause="UNKNOWN_BACKEND RECORDER_OFF RECORDER_EMPTY TORCH_HAS_CHANGED OWN_NUMBERING",
    ),
}
