"""Notes how the script ends: by an exception, by `sys.exit`, or by returning."""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import NoReturn

from nccl_supervisor.ncclext import c10d, errors, frames
from nccl_supervisor.ncclext.messages import Call, Error, Frame

# Time for a traceback to be printed before we report it and are killed for it, if the script never ends.
_PRINTING_S = 0.3


class ScriptEnd:
    """The hooks run on the main thread and only take notes. The monitor's thread reports them."""

    def __init__(self, torch: c10d.Torch, wake: Callable[[], None]) -> None:
        self._torch = torch
        self._wake = wake
        self._error: Error | None = None
        self._error_at = 0.0
        self._exit_status: int | None = None
        self.root_frame: FrameType | None = None  # The script's outermost frame, once the monitor has seen it.
        self.ended = False
        self.status: int | None = None
        self.exit_site: Frame | None = None
        self.failed_call: Call | None = None
        self.handled_at_exit: Error | None = None

    @property
    def error(self) -> Error | None:
        return self._error if self.ended or time.monotonic() - self._error_at >= _PRINTING_S else None

    def install(self) -> None:
        previous_hook, real_exit = sys.excepthook, sys.exit

        def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            # Libraries call the hook to print what they have caught, but never with the script off the stack.
            if sys.flags.inspect == 0 and error is getattr(sys, "last_value", None) and self._script_is_off_stack():
                self.note_error(error)
            previous_hook(kind, error, trace)

        # The interpreter tells nobody the code of a SystemExit.
        @functools.wraps(real_exit)
        def exit(status: str | int | None = None, /) -> NoReturn:
            if threading.current_thread() is threading.main_thread() and not self.ended:
                self._note_exit(status, sys._getframe(1))
            real_exit(status)

        sys.excepthook, sys.exit = excepthook, exit
        # Runs as soon as the script is over, before threads are joined and atexit hooks run: either may hang.
        threading._register_atexit(self.note_end)  # type: ignore[attr-defined]

    def note_error(self, error: BaseException) -> None:
        with contextlib.suppress(Exception):
            if self._error is None:
                self.failed_call = self._torch.call(errors.raised_in(errors.cause(error)))
                self._error_at = time.monotonic()
                self._error = errors.describe(error)

    def note_end(self) -> None:
        if self.ended:
            return
        root, self.root_frame = self.root_frame, None
        uncaught = getattr(sys, "last_value", None)
        if root and dis.opname[root.f_code.co_code[root.f_lasti]].startswith("RETURN"):
            self.status, self.exit_site, self.handled_at_exit, self.failed_call = 0, None, None, None
            self._error = None  # The script caught what left process_group().
        elif isinstance(uncaught, BaseException) and root in errors.raised_in(uncaught):
            self.note_error(uncaught)  # The script has replaced our hook.
        elif self._error is None:
            self.status = self._exit_status
        self.ended = True
        self._wake()

    def _script_is_off_stack(self) -> bool:
        return frames.walk(sys._getframe())[-1].f_code.co_name not in ("<module>", "_run_module_as_main")

    def _note_exit(self, status: object, caller: FrameType) -> None:
        with contextlib.suppress(Exception):
            self._exit_status = status & 0xFF if isinstance(status, int) else int(status is not None)
            self.exit_site = frames.site(frames.places(frames.walk(caller)))
            if (handled := sys.exc_info()[1]) and isinstance(handled, Exception):
                self.handled_at_exit = errors.describe(handled)
                self.failed_call = self._torch.call(errors.raised_in(errors.cause(handled)))
