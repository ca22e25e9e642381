"""Notes how the script ends: by an exception, by `sys.exit`, or by returning."""

from __future__ import annotations

import contextlib
import dis
import functools
import inspect
import signal
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from types import FrameType, TracebackType
from typing import NoReturn

from nccl_supervisor.ncclext.backends import c10d
from nccl_supervisor.ncclext.observe import counters, errors
from nccl_supervisor.ncclext.shared import frames, reading
from nccl_supervisor.ncclext.shared.messages import Call, Error, Frame

# Time for a traceback to be printed before we report it and are killed for it, if the script never ends.
_PRINTING_S = 0.3


@dataclass
class ExitRequest:
    """One call of `sys.exit`: its status, its line, and the exception that was being handled."""

    status: int
    site: Frame | None = None
    handling: Error | None = None
    failed_call: Call | None = None
    in_handler_of: int = 0  # A signal's number.


class ScriptEnd:
    """The script's exception or exit. Hooks on the main thread note them, and the monitor's thread reports them."""

    def __init__(self, torch: c10d.Torch, wake: Callable[[], None], flush: Callable[[], None]) -> None:
        self._torch = torch
        self._wake = wake
        self._flush = flush
        self._last_exit: ExitRequest | None = None  # Caught or not.
        self._error: Error | None = None
        self._error_at = 0.0
        self.root_frame: FrameType | None = None  # The script's outermost frame, once the monitor has seen it.
        self.ended = False
        self.exit: ExitRequest | None = None  # Unknown after a bare `raise SystemExit`.
        self.counters = 0  # Their checksum where the script failed.
        self.failed_call: Call | None = None
        self.call_was_refused = False  # The script's exception is a backend's answer to bad arguments.
        self.abandoned: Error | None = None  # The exception that left `process_group()`.

    @property
    def error(self) -> Error | None:
        return self._error if self.ended or time.monotonic() - self._error_at >= _PRINTING_S else None

    @property
    def raised_at(self) -> Frame | None:
        """While the traceback is being printed, the main thread's own line would only mislead."""
        return self._error["site"] if self._error and not self.ended else None

    def install(self) -> None:
        previous_hook = sys.excepthook

        def excepthook(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            # Libraries call the hook to print what they have caught, but never with the script off the stack.
            if sys.flags.inspect == 0 and error is getattr(sys, "last_value", None) and _script_is_off_stack():
                self._note_error(error)
            previous_hook(kind, error, trace)

        # The interpreter tells nobody the code of a SystemExit.
        @functools.wraps(sys.exit)
        def exit(status: object = None, /) -> NoReturn:
            raise self._watched(SystemExit() if status is None else SystemExit(status))

        sys.excepthook, sys.exit = excepthook, exit
        # Runs as soon as the script is over, before threads are joined and atexit hooks run: either may hang.
        threading._register_atexit(self.note_end)  # type: ignore[attr-defined]

    def note_end(self) -> None:
        if self.ended:
            return
        root, self.root_frame = self.root_frame, None
        uncaught = getattr(sys, "last_value", None)
        child = next((frame for frame in frames.walk(sys._getframe()) if _runs_a_child(frame)), None)
        if child:
            self._note_childs_end(child.f_locals.get("exitcode", 1))
        elif root and dis.opname[root.f_code.co_code[root.f_lasti]].startswith("RETURN"):
            self.exit = ExitRequest(0)
        elif isinstance(uncaught, BaseException) and root in errors.raised_in(uncaught):
            self._note_error(uncaught)  # The script has replaced our hook.
        self.ended = True
        self._wake()
        if child:
            self._flush()  # A forked child goes on to os._exit.

    def _note_childs_end(self, status: int) -> None:
        """`multiprocessing` catches whatever ends its child's function, and torch's spawn turns it into an exit."""
        request = self._last_exit if self._last_exit and self._last_exit.status == status else ExitRequest(status)
        self.exit, self.failed_call = request, request.failed_call
        if status and request.handling:
            self._error = request.handling

    def _note_error(self, error: BaseException) -> None:
        with contextlib.suppress(Exception):
            if self._error is None:
                self.failed_call = self._failed_call(error)
                self._error_at = time.monotonic()
                self._error = errors.describe(error)
                innermost = frames.steps(errors.raised_in(errors.cause(error))[0])[0]
                self.call_was_refused = self._error["origin"] == "OWN" and reading.calls_a_group(innermost)
                self.counters = counters.checksum(errors.raised_in(error))

    def _failed_call(self, error: BaseException) -> Call | None:
        return self._torch.call(errors.raised_in(errors.cause(error)))

    def _watched(self, leaving: SystemExit) -> SystemExit:
        with contextlib.suppress(Exception):
            if threading.get_ident() == threading.main_thread().ident and not self.ended:
                code = leaving.code
                request = ExitRequest(code & 0xFF if isinstance(code, int) else int(code is not None))
                request.site = frames.site(frames.places(frames.steps(sys._getframe())))
                request.in_handler_of = _signal_being_handled()
                if isinstance(handled := sys.exc_info()[1], Exception):
                    request.handling, request.failed_call = errors.describe(handled), self._failed_call(handled)
                self._last_exit = request
                leaving.__dict__["_exit_marker"] = _ExitMarker(self, request)
                if request.status:
                    raised_in = errors.raised_in(handled) if handled else []
                    self.counters = counters.checksum([*raised_in, *frames.walk(sys._getframe())])
        return leaving


class _ExitMarker:
    """An exit request, attached to its SystemExit and freed with it.

    That happens under the script's frames if the exception was caught, and with no frame if it ended the script.
    """

    def __init__(self, end: ScriptEnd, request: ExitRequest) -> None:
        self._end = end
        self._request = request

    def __del__(self, current_frame: Callable[[], FrameType] = sys._getframe) -> None:
        if not self._end.ended and current_frame().f_back is None:
            self._end.exit, self._end.failed_call = self._request, self._request.failed_call

    def __reduce__(self) -> tuple[type[object], tuple[()]]:
        return object, ()


def _signal_being_handled() -> int:
    """One handler often serves several signals, and then its arguments tell which."""
    handlers = {number: _code_of(signal.getsignal(number)) for number in signal.valid_signals()}
    for frame in frames.walk(sys._getframe()):
        if served := [number for number, code in handlers.items() if code is frame.f_code]:
            _, rest, _, variables = inspect.getargvalues(frame)
            given = [*variables.values(), *(variables.get(rest, ()) if rest else ())]
            if any(each is frame.f_back for each in given):  # Otherwise the script has called it itself.
                return next((int(each) for each in given if isinstance(each, int) and each in served), served[0])
    return 0


def _code_of(handler: object) -> object:
    while isinstance(handler, functools.partial):
        handler = handler.func
    return getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None)


def _runs_a_child(frame: FrameType) -> bool:
    return frame.f_code.co_name == "_bootstrap" and frame.f_code.co_filename.endswith("/multiprocessing/process.py")


def _script_is_off_stack() -> bool:
    return frames.steps(sys._getframe())[-1].code.co_name not in ("<module>", "_run_module_as_main")
