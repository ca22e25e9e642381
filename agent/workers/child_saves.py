"""Looks for a save in the processes that a rank has started. See ncclext/runtime/outlets.py."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Mapping

from nccl_supervisor.agent.workers import dumps
from nccl_supervisor.agent.workers.process import catches
from nccl_supervisor.ncclext.shared import procfs
from nccl_supervisor.ncclext.shared.frames import Place
from nccl_supervisor.ncclext.shared.messages import DUMP_SIGNAL, STACKS_FILE

_ANSWER_S = 0.5
_POLL_S = 0.005


def read_stacks(roots: Mapping[int, int], workers: Collection[int]) -> dict[int, list[list[Place]]]:
    """By rank, the stacks of all threads of the Pythons below its root, but for the workers'. It blocks."""
    children = procfs.children()
    # One rank may be another's child, as under Lightning.
    children = {parent: [pid for pid in pids if pid not in roots.values()] for parent, pids in children.items()}
    asked = [
        (rank, file)
        for rank, root in roots.items()
        for pid in procfs.tree(root, children)
        if pid not in workers and (file := _ask(pid))
    ]
    deadline, texts = time.monotonic() + _ANSWER_S, [""] * len(asked)
    while asked and time.monotonic() < deadline:
        time.sleep(_POLL_S)
        before, texts = texts, [_read(file) for _, file in asked]
        if all(texts) and texts == before:
            break
    found: dict[int, list[list[Place]]] = {rank: [] for rank in roots}
    for (rank, _), text in zip(asked, texts, strict=True):
        for stack in dumps.parse(text, with_source=False).stacks:
            found[rank].append([(frame.file, frame.line, frame.function) for frame in stack.frames])
    return found


def _ask(pid: int) -> str:
    """Returns the file in which the answer will be, if the process has one."""
    name = f"/memfd:{STACKS_FILE.format(pid=pid)} (deleted)"
    with contextlib.suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            with contextlib.suppress(OSError):
                if os.readlink(file := f"/proc/{pid}/fd/{fd}") == name and catches(pid, DUMP_SIGNAL):
                    os.truncate(file, 0)
                    os.kill(pid, DUMP_SIGNAL)
                    return file
    return ""


def _read(file: str) -> str:
    try:
        with open(file, errors="replace") as stacks:
            return stacks.read().lstrip("\0")  # The process writes on where it left off.
    except OSError:
        return "gone"
