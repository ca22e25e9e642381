"""Has Python tell us of each call of a few of torch's functions, which are neither wrapped nor replaced.

This is `sys.monitoring`, which came with Python 3.12. It costs nothing in any other function.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Mapping
from types import CodeType
from typing import Any

Listener = Callable[[Mapping[str, Any]], None]  # Takes the call's arguments, on the thread that makes it.

_UNASSIGNED_TOOLS = (4, 3)  # The others are meant for debuggers, coverage, profilers and optimizers.
_monitoring: Any = getattr(sys, "monitoring", None)
_listeners: dict[int, Listener] = {}  # By the id of a code object, whose own hash is slow.


def add(function: Callable[..., object], listener: Listener) -> None:
    code = inspect.unwrap(function).__code__
    _listeners[id(code)] = listener
    _monitoring.set_local_events(_tool(), code, _monitoring.events.PY_START)


def are_possible() -> bool:
    return _tool() is not None


@functools.cache
def _tool() -> int | None:
    for tool in _UNASSIGNED_TOOLS if _monitoring else ():
        with contextlib.suppress(ValueError):
            _monitoring.use_tool_id(tool, "nccl-supervisor")
            _monitoring.register_callback(tool, _monitoring.events.PY_START, _on_start)
            return tool
    return None


def _on_start(code: CodeType, _offset: int) -> None:
    try:  # noqa: SIM105
        _listeners[id(code)](sys._getframe(1).f_locals)
    except (LookupError, AttributeError, TypeError):
        pass  # Torch will tell the script what is wrong with its arguments. A signal handler's exception goes through.
