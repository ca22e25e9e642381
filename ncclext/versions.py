"""What older torches need before they are imported."""

from __future__ import annotations

import contextlib
import os
import re
from importlib.machinery import PathFinder

_BUFFER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RECORDER_ON_SINCE = (2, 11)
_ENTRIES = "2000"  # The default of those that have it on.


def turn_on_recorder() -> None:
    """Torch 2.9 records nothing of Gloo unless it is asked to."""
    if not any(name in os.environ for name in _BUFFER_VARIABLES) and _version() < _RECORDER_ON_SINCE:
        os.environ[_BUFFER_VARIABLES[0]] = _ENTRIES


def _version() -> tuple[int, ...]:
    spec = PathFinder.find_spec("torch")
    path = os.path.join(os.path.dirname(spec.origin or ""), "version.py") if spec else os.devnull
    with contextlib.suppress(OSError), open(path) as file:
        if found := re.search(r"__version__ = .(\d+)\.(\d+)", file.read()):
            return int(found[1]), int(found[2])
    return _RECORDER_ON_SINCE
