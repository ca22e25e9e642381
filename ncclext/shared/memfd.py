"""Files in memory, which need no writable folder."""

from __future__ import annotations

import ctypes
import os

_CLOSE_ON_EXEC = 1


def create(name: str = "nccl-supervisor") -> int:
    """Through libc, since Pythons that were built for old systems, such as conda's, have no `os.memfd_create`."""
    fd: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return fd
