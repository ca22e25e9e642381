"""Describes an exception, and tells a script's own from those that a peer's death or absence causes."""

from __future__ import annotations

import re
import traceback
from types import FrameType

from nccl_supervisor.ncclext.shared import frames
from nccl_supervisor.ncclext.shared.messages import Error, clip

# Gloo raises plain RuntimeErrors, and a misused backend raises DistBackendError too: the text decides.
_FROM_TRANSPORT = re.compile(
    r"gloo[/\\]transport|Gloo connect|monitoredBarrier|Watchdog caught|timed out during finalize"
)
_TIMEOUT = re.compile(r"[Tt]imed out|timeout|Timeout|failed to pass monitoredBarrier")
_BROKEN = re.compile(
    r"ncclRemoteError|ncclSystemError|remote process exit|communicator was aborted|Connection "
    r"|NCCL operation failed|NCCL Async Error"
)


def chain(error: BaseException) -> list[BaseException]:
    """The exception and those that led to it, the first one raised last."""
    errors = [error]
    while (earlier := errors[-1].__cause__ or errors[-1].__context__) and not any(earlier is e for e in errors):
        errors.append(earlier)
    return errors


def origin(error: BaseException) -> str:
    if not isinstance(error, RuntimeError):
        return "OWN"
    name, text = type(error).__name__, _text(error)
    if name in ("DistNetworkError", "DistStoreError") or _FROM_TRANSPORT.search(text):
        # Gloo says "timed out connecting" once it has been refused a few times, however soon that is.
        return "TIMEOUT" if _TIMEOUT.search(text) and "SO_ERROR: Connection refused" not in text else "CONNECTION"
    if (name == "DistBackendError" and _TIMEOUT.search(text)) or "NCCL operation timed out" in text:
        return "TIMEOUT"
    return "CONNECTION" if (name == "DistBackendError" or "NCCL" in text) and _BROKEN.search(text) else "OWN"


def cause(error: BaseException) -> BaseException:
    """The exception that explains the others: the first failed collective, or what was being handled then."""
    errors = chain(error)
    failed = [index for index, each in enumerate(errors) if origin(each) != "OWN"]
    if not failed:
        return error
    first = failed[-1]
    # Libraries catch a ConnectionError or the like and raise theirs from it; that is no separate cause.
    handled = errors[first].__context__ if errors[first].__cause__ is None else None
    return handled if isinstance(handled, Exception) else errors[first]


def raised_in(error: BaseException) -> list[FrameType]:
    """The frames that the exception passed through, innermost first."""
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][::-1]


def describe(error: BaseException) -> Error:
    first = cause(error)
    steps = list(traceback.walk_tb(first.__traceback__))[::-1]
    return {
        "type": clip(type(first).__name__, 100),
        "message": clip(_text(first), 2000),
        "traceback": clip("".join(traceback.format_exception(error)), 12000),
        "site": frames.site((frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in steps),
        "origin": origin(first),
        "failed_again": any(origin(each) != "OWN" for each in chain(error) if each is not first),
    }


def _text(error: BaseException) -> str:
    try:
        return str(error)
    except Exception:
        return "<str() of the exception failed>"
