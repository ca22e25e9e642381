"""Keeps the main thread from beginning another save while we wait for one in the background.

A script that saves back to back would otherwise never be without one, and we would cut the last. The main thread is not
simply stopped where it is, because it may hold a lock that the save needs. It runs on until it calls a save, or hands
work to a thread or a process.
"""

from __future__ import annotations

import _thread
import signal
import sys
import threading
from types import FrameType

from nccl_supervisor.ncclext.shared import frames
from nccl_supervisor.ncclext.shared.messages import GATE_SIGNAL
from nccl_supervisor.ncclext.shared.save_stacks import is_a_save

_HANDS_WORK_OVER = frozenset({"start", "submit", "put", "put_nowait", "apply_async"})
_STARTS_A_PROCESS = frozenset({"__init__", "run", "call", "check_call"})


def install() -> None:
    """Must run on the main thread."""
    signal.signal(GATE_SIGNAL, _set_hook)


def close() -> None:
    if signal.getsignal(GATE_SIGNAL) is _set_hook:
        _thread.interrupt_main(GATE_SIGNAL)  # type: ignore[arg-type]


def _set_hook(*_: object) -> None:
    sys.setprofile(_hook)  # Only a thread itself can set its hook.


def _hook(frame: FrameType, event: str, _: object) -> None:
    if event == "call" and _may_begin_a_save(frame):
        _stand_at_the_gate()


def _stand_at_the_gate() -> None:
    """`pending_save` knows this function by its name."""
    threading.Event().wait()


def _may_begin_a_save(frame: FrameType) -> bool:
    code, caller = frame.f_code, frame.f_back
    if caller is None or frames.in_standard_library(caller.f_code.co_filename):
        return False
    if frames.in_standard_library(code.co_filename):
        starts_a_process = code.co_filename.endswith("/subprocess.py") and code.co_name in _STARTS_A_PROCESS
        begins = starts_a_process or code.co_name in _HANDS_WORK_OVER
    else:
        begins = is_a_save(code)
    return begins and not any(is_a_save(each.f_code) for each in frames.walk(caller))
