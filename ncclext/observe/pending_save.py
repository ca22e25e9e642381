"""Follows the save that a worker has under way, in any of its threads."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from nccl_supervisor.ncclext.observe import source
from nccl_supervisor.ncclext.shared import frames, reading, save_stacks
from nccl_supervisor.ncclext.shared.frames import Step
from nccl_supervisor.ncclext.shared.messages import PendingSave, clip

if TYPE_CHECKING:
    from concurrent.futures import Future

_MOST_ACTIVE_FIRST = ("WRITING", "WAITS_FOR_PROCESS", "WAITS_FOR_PEERS")
# What the libraries' own functions call the place that they write to.
_PATH_ARGUMENTS = ("checkpoint_id", "storage_writer", "f", "filename")


class SaveTracker:
    """Where each saving thread stood at the last poll, and since when."""

    def __init__(
        self, is_blocked_on_peers: Callable[[Step], bool], on_end: Callable[[PendingSave | None], None]
    ) -> None:
        """The first takes the main thread's innermost frame.

        The second is called by a thread as its save ends, with that save if it has failed.
        """
        self.pending: PendingSave | None = None
        self._is_blocked_on_peers = is_blocked_on_peers
        self._on_end = on_end
        self._stood: dict[int, tuple[Step, float]] = {}

    def poll(self, *, is_awaited: bool) -> bool:
        """Returns whether `pending` is up to date. Until we wait for it, only a save in the background matters."""
        now, main, stacks = time.monotonic(), threading.main_thread().ident or 0, background_saves()
        for thread in stacks:
            self._mark(thread)
        if is_awaited and _main_is_saving(stack := frames.steps(frames.main_frame())):
            stacks[main] = stack
        had_one, stood = bool(self._stood), self._stood
        self._stood = {
            thread: stood[thread] if thread in stood and stood[thread][0] == stack[0] else (stack[0], now)
            for thread, stack in stacks.items()
        }
        if not stacks:
            if had_one and is_awaited:
                return False  # One more poll, since a thread may be between two saves of its queue.
            self.pending = None
            return True
        states = {thread: self._state(stack, now - self._stood[thread][1]) for thread, stack in stacks.items()}
        if main in stacks and self._is_blocked_on_peers(stacks[main][0]):
            states[main] = "WAITS_FOR_PEERS"
        thread = min(states, key=lambda each: _MOST_ACTIVE_FIRST.index(states[each]))
        place = frames.users_place(frames.places(stacks[thread]))
        self.pending = {
            "state": states[thread],
            "site": frames.describe_without_source(*place) if place else None,
            "path": _path(thread),
            "in_background": stacks.keys() != {main},
        }
        return True

    def _mark(self, thread: int) -> None:
        stack = frames.walk(sys._current_frames().get(thread))
        saving = [frame for frame in stack if save_stacks.is_a_save(frame.f_code)]
        if saving and saving[-1].f_trace is None:
            saving[-1].f_trace = _ReturnMarker(lambda: self._on_end(None))
            tasks = (each for each in stack if each.f_code.co_filename.endswith("/concurrent/futures/thread.py"))
            futures = (getattr(each.f_locals.get("self"), "future", None) for each in tasks)
            if future := next(filter(None, futures), None):
                future.add_done_callback(functools.partial(self._note_result, _path(thread)))

    def _note_result(self, path: str, future: Future[object]) -> None:
        """A peer's death fails a save within milliseconds, and a script may never ask for the result."""
        if not future.cancelled() and future.exception() is not None:
            self._on_end({"state": "FAILED", "site": None, "path": path, "in_background": True})

    def _state(self, stack: list[Step], still_s: float) -> str:
        places = list(frames.places(stack))
        if save_stacks.is_in_collective(places) and still_s >= save_stacks.STILL_S:
            return "WAITS_FOR_PEERS"
        return "WAITS_FOR_PROCESS" if save_stacks.waits_for_process(places) else "WRITING"


class _ReturnMarker:
    """Stands where a frame keeps its trace function, which only a debugger calls. It goes with the frame."""

    def __init__(self, on_return: Callable[[], None]) -> None:
        self._on_return = on_return

    def __call__(self, *_: object) -> None:
        """Traces nothing."""

    def __del__(self) -> None:
        self._on_return()


def background_saves() -> dict[int, list[Step]]:
    """The stack of each saving thread other than the main one and the caller. Cheap enough for every poll."""
    current = sys._current_frames()
    for thread in (threading.get_ident(), threading.main_thread().ident or 0):
        current.pop(thread, None)
    stacks = {
        thread: frames.steps(frame)
        for thread, frame in current.items()
        if any(save_stacks.is_a_save(each.f_code) for each in frames.walk(frame))
    }
    del current
    return {
        thread: stack
        for thread, stack in stacks.items()
        if not stack[-1].code.co_filename.endswith(frames.OUR_THREADS)
        and save_stacks.is_saving(list(frames.places(stack)))
        and not _sleeps_between_saves(stack)
    }


def is_distributed_save_under_way() -> bool:
    steps = (step for stack in background_saves().values() for step in stack)
    return any("/torch/distributed/checkpoint/" in step.code.co_filename for step in steps)


def _sleeps_between_saves(stack: list[Step]) -> bool:
    """As a thread does that runs `save_periodically`."""
    step, *callers = stack
    if not reading.sleeps(step) or reading.in_save(frames.places(callers)):
        return False
    return source.repeats_until_stopped(step.code.co_filename, step.line or 0)


def _main_is_saving(stack: list[Step]) -> bool:
    """One that stands at the gate has called a save, and has not begun it."""
    is_held = any(step.code.co_name == "_stand_at_the_gate" for step in stack)
    return not is_held and reading.in_save(frames.places(stack))


def _path(thread: int) -> str:
    """The locals of a library's frame hold nothing that its save does not hold anyway."""
    for frame in reversed(frames.walk(sys._current_frames().get(thread))):
        if reading.in_library_save([(frame.f_code.co_filename, 0, frame.f_code.co_name)]):
            for argument in map(frame.f_locals.get, _PATH_ARGUMENTS):
                with contextlib.suppress(TypeError, KeyError):
                    given = argument if isinstance(argument, str | os.PathLike) else vars(argument)["path"]
                    return clip(os.fsdecode(given), 300)
    return ""
