"""Stops user code for good, so that communicators can be aborted.

An aborted NCCL collective returns at once, with no error and a wrong tensor. A thread that is blocked on it
cannot be stopped there, so the fence lies in wait for it, in three layers:

1. Signals with Python handlers are ignored from now on.
2. A pending signal of ours parks the main thread before its next instruction.
3. A profile hook parks any thread at its next call. This stops the other threads, and the handlers of signals
   that arrived while the main thread was blocked: Python would run those before ours.

Parking is a C call that never returns. Python code in its place would give pending handlers a chance to run.
"""

from __future__ import annotations

import _thread
import ctypes
import functools
import signal
import sys
from typing import Any

from nccl_supervisor.ncclext.shared.messages import FENCE_SIGNAL

_MUTEX_BYTES = 64  # At least sizeof(pthread_mutex_t), which starts as zeros.


class Fence:
    """A mutex that is never unlocked, and the signal handler and profile hook that block on it."""

    def __init__(self) -> None:
        """Must run on the main thread."""
        self._libc = ctypes.CDLL(None)
        self._mutex = ctypes.create_string_buffer(_MUTEX_BYTES)
        self._libc.pthread_mutex_lock(self._mutex)
        self._handler = self._parker(ctypes.py_object, 2)
        self._hook: Any = None
        signal.signal(FENCE_SIGNAL, self._handler)

    def close(self) -> bool:
        """Fence every thread but the caller's. False if user code could still run."""
        intact = signal.getsignal(FENCE_SIGNAL) is self._handler
        for number in signal.valid_signals():
            if callable(signal.getsignal(number)):
                self._libc.signal(number, ctypes.c_void_p(signal.SIG_IGN))  # signal.signal is main-thread only.
        self._hook_other_threads()
        if intact:
            _thread.interrupt_main(FENCE_SIGNAL)  # type: ignore[arg-type]
        return intact

    def _parker(self, argument_type: Any, arguments: int) -> Any:
        """A callable that ignores its arguments, releases the GIL and blocks for ever."""
        prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, *[argument_type] * arguments)
        return functools.partial(prototype(("pthread_mutex_lock", self._libc)), ctypes.addressof(self._mutex))

    def _hook_other_threads(self) -> None:
        if sys.version_info >= (3, 12):
            import operator

            # One trip through C, or the hook would park this thread before it could remove its own.
            hook_all = functools.partial(sys._setprofileallthreads, self._parker(ctypes.py_object, 3))
            list(map(operator.call, (hook_all, functools.partial(sys.setprofile, None))))
        else:
            pointer, api = ctypes.c_void_p, ctypes.PyDLL(None)
            self._hook = ctypes.CFUNCTYPE(ctypes.c_int, *[pointer] * 4)(self._parker(pointer, 4))
            for name in ("PyThreadState_Get", "PyInterpreterState_Get", "PyInterpreterState_ThreadHead"):
                getattr(api, name).restype = pointer
            api.PyThreadState_Next.restype = pointer
            # Keep the GIL for the whole walk: a thread that ends meanwhile would free its state under us.
            sys.setswitchinterval(3600)
            state = api.PyInterpreterState_ThreadHead(pointer(api.PyInterpreterState_Get()))
            while state:
                if state != api.PyThreadState_Get():
                    api._PyEval_SetProfile(pointer(state), self._hook, None)
                state = api.PyThreadState_Next(pointer(state))
            sys.setswitchinterval(0.005)
