"""Turns Python frames into messages, and finds the line that a user should be shown.

A frame that we hold keeps its locals alive after its function returns, tensors included. So another thread's
frames are copied into steps at once, before any call that could release the GIL.
"""

from __future__ import annotations

import linecache
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import NamedTuple

from nccl_supervisor.ncclext.shared.messages import Frame, Stack, clip

Place = tuple[str, int | None, str]  # file, line, function

MAX_FRAMES = 64
MAX_THREADS = 12

_STANDARD_LIBRARY = re.compile(r"^<frozen |/lib(64)?/python3\.\d+t?/(?!site-packages/|dist-packages/)")
# Torch may also be built from source, or be on PYTHONPATH.
_TORCH = re.compile(
    r"-packages/torch/|/torch/(_\w+|amp|autograd|cuda|distributed|futures|nn|optim|serialization|utils)(/|\.py$)"
)
_C10D_FILES = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/rendezvous.py")
# What torch.compile and torch.fx generate is no more the script's than an installed package is.
_LIBRARY = re.compile(r"-packages/|/torchinductor_|^<eval_with_key>")
_OURS = "/ncclext/"
OUR_THREADS = "/ncclext/runtime/threads.py"  # Their outermost frame is in this file.


class Step(NamedTuple):
    """Where one frame stood."""

    code: CodeType
    offset: int
    line: int | None


def in_standard_library(file: str) -> bool:
    return _STANDARD_LIBRARY.search(file) is not None


def in_torch(file: str) -> bool:
    return _TORCH.search(file) is not None


def in_c10d(file: str) -> bool:
    return file.endswith(_C10D_FILES)


def is_users(file: str) -> bool:
    return not (in_standard_library(file) or in_torch(file) or _OURS in file)


def is_scripts(file: str) -> bool:
    """The user's own code, as opposed to a library that they have installed."""
    return is_users(file) and not _LIBRARY.search(file)


def without_ours(stack: Iterable[Place]) -> list[Place]:
    return [place for place in stack if _OURS not in place[0]]


def walk(frame: FrameType | None) -> list[FrameType]:
    """The frame and its callers, innermost first."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    return frames


def step(frame: FrameType | None) -> Step | None:
    return Step(frame.f_code, frame.f_lasti, frame.f_lineno) if frame else None


def steps(frame: FrameType | None) -> list[Step]:
    """Innermost first."""
    return [Step(each.f_code, each.f_lasti, each.f_lineno) for each in walk(frame)]


def describe(file: str, line: int | None, function: str) -> Frame:
    frame = describe_without_source(file, line, function)
    frame["source"] = clip(linecache.getline(file, frame["line"]).strip(), 160)
    return frame


def describe_without_source(file: str, line: int | None, function: str) -> Frame:
    return {"file": clip(file, 300), "line": max(line or 0, 0), "function": clip(function, 100), "source": ""}


def users_place(stack: Iterable[Place]) -> Place | None:
    """The innermost one outside torch and the standard library."""
    known = without_ours(stack)
    return next((place for place in known if is_users(place[0])), known[0] if known else None)


def site(stack: Iterable[Place], describe: Callable[[str, int | None, str], Frame] = describe) -> Frame | None:
    """The line to show a user. If it is a library's, it comes with the script's own line that led there."""
    known = list(stack)
    if (chosen := users_place(known)) is None:
        return None
    own = next((place for place in known if is_scripts(place[0])), chosen)
    frame = describe(*chosen)
    if own is not chosen:
        frame["script"] = describe(*own)
    return frame


def places(stack: Iterable[Step]) -> Iterator[Place]:
    return ((each.code.co_filename, each.line, each.code.co_name) for each in stack)


def main_frame() -> FrameType | None:
    return sys._current_frames().get(threading.main_thread().ident or 0)


def other_frames() -> dict[str, FrameType]:
    """The innermost frame of every thread but the main one, the caller's and our own. Do not keep them."""
    names = {thread.ident: thread.name for thread in threading.enumerate()}
    current = sys._current_frames()
    # With our own frame in it, this dictionary would be part of a cycle, and keep every frame until the collector ran.
    for ident in (threading.get_ident(), threading.main_thread().ident or 0):
        current.pop(ident, None)
    found = {f"{names.get(ident, 'thread')} ({ident:#x})": frame for ident, frame in current.items()}
    return {
        name: frame for name, frame in found.items() if not walk(frame)[-1].f_code.co_filename.endswith(OUR_THREADS)
    }


def other_threads() -> dict[str, list[Step]]:
    return {name: steps(frame) for name, frame in other_frames().items()}


def stacks() -> list[Stack]:
    threads = [("main", steps(main_frame())), *sorted(other_threads().items())]
    return [
        {"thread": clip(name, 100), "frames": [describe(*at) for at in without_ours(places(frames))[:MAX_FRAMES]]}
        for name, frames in threads[:MAX_THREADS]
    ]
