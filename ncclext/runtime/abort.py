"""Aborts a fenced worker's communicators, and says when it may be killed.

What makes the kill safe is that no kernel still waits on a peer's memory. NCCL's abort brings that about in
milliseconds. Then it takes half a second to join threads that sleep in a poll, and frees what the kill frees anyway.
"""

from __future__ import annotations

import _thread
import contextlib
import threading
from collections.abc import Callable

from nccl_supervisor.ncclext.backends.c10d import Torch


def abort(torch: Torch, tell: Callable[[bool], None]) -> None:
    """Tells once whether it has worked: when the GPUs are idle, or else when torch returns."""
    first = threading.Lock()

    def tell_once(aborted: bool) -> None:
        if first.acquire(blocking=False):
            tell(aborted)

    def tell_when_idle() -> None:
        if torch.wait_for_gpus():
            tell_once(True)

    with contextlib.suppress(RuntimeError):  # No thread starts while Python is shutting down.
        _thread.start_new_thread(tell_when_idle, ())
    tell_once(torch.abort())
