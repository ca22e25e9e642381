"""Shows an agent which of a trainer's processes are alive, even from another pid namespace or after a restart.

Each of them locks one byte of a file beside the agent's socket. The kernel drops the lock when the process ends, and
a child does not inherit it.
"""

from __future__ import annotations

import contextlib
import os

_KEY_BYTES = 5  # Some file systems refuse a larger offset.


def path(socket: str) -> str:
    return f"{socket}.presence"


def enter(socket: str) -> int:
    """Returns this process's key. The descriptor stays open for good."""
    key = int.from_bytes(os.urandom(_KEY_BYTES), "big")
    os.makedirs(os.path.dirname(socket), mode=0o700, exist_ok=True)
    fd = os.open(path(socket), os.O_RDWR | os.O_CREAT, 0o644)
    os.lseek(fd, key, os.SEEK_SET)
    os.lockf(fd, os.F_TLOCK, 1)
    return key


def is_present(socket: str, key: int | None = None) -> bool:
    """Whether the process with this key, or else any, is alive."""
    with contextlib.suppress(FileNotFoundError), open(path(socket), "rb", buffering=0) as file:
        file.seek(key or 0)
        try:
            os.lockf(file.fileno(), os.F_TEST, 0 if key is None else 1)
        except (BlockingIOError, PermissionError):
            return True
    return False
