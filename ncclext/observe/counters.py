"""Tells one point of a training from another, for a script that does not give us its steps.

A script may resume from a file that we never saw it write, and then fail after as many steps as the last time. Its own
loop variables show that it has moved on. Only their checksum leaves the process.
"""

from __future__ import annotations

import re
import zlib
from collections.abc import Iterable
from types import FrameType

from nccl_supervisor.ncclext.shared import frames

_COUNTER = re.compile(r"step|epoch|iter|batch|update|^(i|it|n|s|t)$", re.IGNORECASE)


def checksum(stack: Iterable[FrameType]) -> int:
    """Only for frames that have ended or are about to: reading a frame's variables keeps their tensors alive."""
    own = (frame for frame in stack if frames.is_users(frame.f_code.co_filename))
    variables = (pair for frame in own for pair in list(frame.f_locals.items()))
    found = [f"{name}={value:x}" for name, value in variables if type(value) is int and _COUNTER.search(str(name))]
    return zlib.crc32(" ".join(found).encode())
