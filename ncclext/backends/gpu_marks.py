"""Tells which collectives a rank's GPU has reached, where the recorder cannot.

Before each collective, a hook has the script's stream write a number into pinned host memory. The GPU does so once all
earlier work has ended. Our thread then reads plain memory: it calls nothing of CUDA's, and holds no tensor.
"""

from __future__ import annotations

import contextlib
import ctypes
import itertools
import re
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

from nccl_supervisor.ncclext.backends import cuda
from nccl_supervisor.ncclext.backends.base import GroupInfo
from nccl_supervisor.ncclext.shared import frames

HOOK_ID = 0x4E53_5550  # Any number that the script is unlikely to use.

_SLOTS = 4096  # More than CUDA lets a script queue ahead of its GPU.
_SLOT_BYTES = 8
_MAY_ISSUE = re.compile(r"/torch/(distributed|autograd|_ops\.py)")

_Marks = deque[tuple[int, int]]  # The recorder's `op_id` and the number to be written, oldest first.


class _Hooks:
    """The hooks that have yet to be added, by group.

    Torch does not lock its table of hooks, and between two of its instructions the main thread is not in that table.
    So Python is asked to test this object's truth there. Unlike a ctypes callback, that lets the exception of a signal
    handler through to the script.
    """

    def __init__(self) -> None:
        self.due: weakref.WeakKeyDictionary[Any, Callable[[Any], None]] = weakref.WeakKeyDictionary()
        self._asked = False

    def add_soon(self) -> None:
        if self.due and not self._asked and not _others_may_issue():
            api, argument = ctypes.pythonapi, ctypes.py_object(self)
            api.Py_IncRef(argument)  # The call may come as Python shuts down.
            self._asked = True
            if api.Py_AddPendingCall(api.PyObject_IsTrue, argument):
                self._asked = False

    def __bool__(self) -> bool:
        self._asked = False
        while self.due and not _others_may_issue():
            group, hook = self.due.popitem()
            with contextlib.suppress(AttributeError, TypeError):  # Without marks, a stuck GPU reads as `network`.
                group.register_pre_hook(HOOK_ID, hook)
        return False


def _others_may_issue() -> bool:
    return any(_MAY_ISSUE.search(stack[0].code.co_filename) for stack in frames.other_threads().values())


class GpuMarks:
    """The marks that have been queued for each group, and the memory that the GPU writes them to."""

    def __init__(self) -> None:
        self._marks: weakref.WeakKeyDictionary[GroupInfo, _Marks] = weakref.WeakKeyDictionary()
        self._hooks = _Hooks()
        self._numbers = itertools.count(1)
        self._address = 0
        self._written: Sequence[int] = ()

    def add(self, info: GroupInfo, group: Any) -> None:
        with contextlib.suppress(OSError, AttributeError):  # Not NVIDIA's driver, or too old a one.
            self._hooks.due[group] = self._hook(self._marks.setdefault(info, deque(maxlen=_SLOTS)))

    def remove(self, group: Any) -> None:
        self._hooks.due.pop(group, None)
        group.unregister_pre_hook(HOOK_ID)

    def add_due_hooks(self) -> None:
        """Called at each poll."""
        self._hooks.add_soon()

    def unreached(self, info: GroupInfo | None) -> set[int]:
        """By `op_id`. A collective without a mark is not among them."""
        marks = self._marks.get(info) if info else None
        return {op_id for op_id, number in list(marks or ()) if not self._is_written(number)}

    def count_unreached(self) -> int:
        for marks in self._marks.values():  # Those of destroyed groups too.
            self._drop_reached(marks)
        return sum(map(len, self._marks.values()))

    def _drop_reached(self, marks: _Marks) -> None:
        while marks and self._is_written(marks[0][1]):
            marks.popleft()

    def _is_written(self, number: int) -> bool:
        return self._written[number % _SLOTS] >= number

    def _hook(self, marks: _Marks) -> Callable[[Any], None]:
        native = sys.modules["torch"]._C
        is_capturing, stream_of = native._cuda_isCurrentStreamCapturing, native._cuda_getCurrentRawStream
        write, numbers, note = cuda.stream_writer(), self._numbers, marks.append

        def before_collective(call: Any) -> None:
            # A captured mark would be written again at each replay.
            if not is_capturing() and (address := self._address or self._allocate()):
                number = next(numbers)
                if not write(stream_of(-1), address + number % _SLOTS * _SLOT_BYTES, number, 0):
                    note((call.op_id, number))

        return before_collective

    def _allocate(self) -> int:
        """On a thread of the script's, in its context. The memory is never freed, since that would sync the GPU."""
        if address := cuda.pinned_zeros(_SLOTS * _SLOT_BYTES):
            self._written = (ctypes.c_uint64 * _SLOTS).from_address(address)  # type: ignore[assignment]
            self._address = address
        return address
