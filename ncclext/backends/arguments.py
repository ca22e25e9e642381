"""The arguments that the Flight Recorder leaves out: a collective's root, and the splits of an all-to-all.

A rank that passed a wrong one has often returned from that call by the time its peers are stuck, so no stack shows it.
But each of these functions makes an options object just before it issues its collective. We note the arguments there,
which leaves the collective itself alone, and pair the notes with the recorder's entries by their times.
"""

from __future__ import annotations

import bisect
import math
import sys
import time
from collections import deque
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from nccl_supervisor.ncclext.backends import entries
from nccl_supervisor.ncclext.backends.entries import Entry

MAX_SPLITS = 128

_MAX_NOTES = 256
# An entry that comes later than this after a note may be one that C++ issued, after torch refused the noted call.
_ISSUED_WITHIN_NS = 1_000_000_000
# For each class of options: the function that makes one, the recorder's name for it, and its variables to note.
_CALLS = {
    "BroadcastOptions": ("broadcast", "broadcast", ("group_src",)),
    "ScatterOptions": ("scatter", "scatter", ("group_src",)),
    "ReduceOptions": ("reduce", "reduce", ("group_dst",)),
    "GatherOptions": ("gather", "gather", ("group_dst",)),
    "AllToAllOptions": ("all_to_all_single", "all_to_all", ("input_split_sizes", "output_split_sizes")),
}


class _Note(NamedTuple):
    """The arguments of one call."""

    at_ns: int
    group: str
    op: str
    values: list[Any]  # The root's rank in the group, or both lists of splits. None for what we do not read.


class Arguments:
    """The notes of this rank's last calls."""

    def __init__(self) -> None:
        self.installed = False
        self._notes: deque[_Note] = deque(maxlen=_MAX_NOTES)

    def install(self, module: Any) -> None:
        self.installed = True
        for name, call in _CALLS.items():
            self._watch(getattr(module, name), *call)

    def add_to(self, recorded: Iterable[Entry], group: str, members: Sequence[int]) -> None:
        """`recorded` are the entries of one group, oldest first."""
        notes = [note for note in self._notes.copy() if note.group == group]
        times, previous_ns = [note.at_ns for note in notes], 0
        for entry in recorded if notes and members else ():
            created_ns = entry["time_created_ns"]
            note = notes[max(bisect.bisect_right(times, created_ns) - 1, 0)]
            if max(previous_ns, created_ns - _ISSUED_WITHIN_NS) < note.at_ns <= created_ns:
                entry.update(_fields(note, entry, members) if note.op == entries.op_of(entry) else {})
            previous_ns = created_ns

    def _watch(self, options: Any, function: str, op: str, names: Sequence[str]) -> None:
        original, notes = options.__init__, self._notes

        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            try:
                caller = sys._getframe(1)
                if caller.f_code.co_name == function:
                    variables = caller.f_locals
                    group = "0" if variables["group"] is None else variables["group"].group_name
                    notes.append(_Note(time.time_ns(), group, op, [_copy(variables[name]) for name in names]))
            except (LookupError, AttributeError, TypeError, ValueError):
                return  # It is another torch than we know. An exception of a signal handler's goes through.

        options.__init__ = init


def _copy(value: Any) -> Any:
    """Plain numbers only: a list may be changed later, and reading a tensor would wait for its GPU."""
    if isinstance(value, list | tuple):
        plain = len(value) <= MAX_SPLITS and all(map(_is_number, value))
        return list(map(int, value)) if plain else None
    return int(value) if _is_number(value) else None


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value).__module__ == "numpy" and value.ndim == 0)


def _fields(note: _Note, entry: Entry, members: Sequence[int]) -> Entry:
    if len(note.values) == 1:
        root = note.values[0]
        return {"root": members[root]} if root in range(len(members)) else {}
    sides = zip(note.values, (entry["input_sizes"], entry["output_sizes"]), strict=True)
    sends, expects = (_elements(splits, shapes, members) for splits, shapes in sides)
    return {"sends": sends, "expects": expects} if sends and expects else {}


def _elements(splits: list[int] | None, shapes: list[list[int]], members: Sequence[int]) -> list[int]:
    """For each member, lowest rank first. Empty unless the splits fit the recorded tensor."""
    if splits is None or len(shapes) != 1 or not shapes[0] or len(members) > MAX_SPLITS:
        return []
    rows, *row = shapes[0]
    splits = splits or [rows // len(members)] * len(members)
    if len(splits) != len(members) or sum(splits) != rows or min(splits) < 0:
        return []
    return [count * math.prod(row) for _, count in sorted(zip(members, splits, strict=True))]
