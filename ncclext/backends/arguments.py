"""The arguments that the Flight Recorder leaves out: a collective's root and operator, and an all-to-all's splits.

A rank that passed a wrong one has often returned from that call by the time its peers are stuck, so no stack shows it.
But each of these functions makes an options object just before it issues its collective. We note the arguments there,
which leaves the collective itself alone, and pair the notes with the recorder's entries by their times.
"""

from __future__ import annotations

import bisect
import functools
import math
import sys
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

from nccl_supervisor.ncclext.backends import entries
from nccl_supervisor.ncclext.backends.entries import Entry

MAX_SPLITS = 128
MAX_NOTES = 2000  # As many as the recorder holds by default.

_MAX_NOTES_OF_SPLITS = 256
# An entry that comes later than this after a note may be one that C++ issued, after torch refused the noted call.
_ISSUED_WITHIN_NS = 1_000_000_000
# By class of options: how the names of the functions that make one begin, the recorder's name, and the variables.
_CALLS = {
    "BroadcastOptions": ("broadcast", "broadcast", ("group_src",)),
    "ScatterOptions": ("scatter", "scatter", ("group_src",)),
    "ReduceOptions": ("reduce", "reduce", ("group_dst", "op")),
    "GatherOptions": ("gather", "gather", ("group_dst",)),
    "AllToAllOptions": ("all_to_all_single", "all_to_all", ("input_split_sizes", "output_split_sizes")),
}
# These are called too often to be noted all the time.
_FREQUENT_CALLS = {
    "AllreduceOptions": ("all_reduce", "all_reduce", ("op",)),
    "ReduceScatterOptions": ("reduce_scatter", "reduce_scatter", ("op",)),
}


class _Note(NamedTuple):
    """The arguments of one call."""

    at_ns: int
    group: str
    op: str
    values: dict[str, Any]  # By variable. None for what we do not read.


class Arguments:
    """The notes of this rank's last calls."""

    def __init__(self) -> None:
        self.installed = False
        self._notes: deque[_Note] = deque(maxlen=MAX_NOTES)
        self._notes_of_splits: deque[_Note] = deque(maxlen=_MAX_NOTES_OF_SPLITS)
        self._frequent: list[tuple[Any, Any, Any]] = []  # Each class, with its own constructor and ours.
        self._notes_frequent = False

    def install(self, module: Any) -> None:
        self.installed = True
        for name, call in _CALLS.items():
            getattr(module, name).__init__ = self._noting(getattr(module, name).__init__, *call)
        for name, call in _FREQUENT_CALLS.items():
            options = getattr(module, name)
            self._frequent.append((options, vars(options)["__init__"], self._noting(options.__init__, *call)))

    def note_frequent(self, *, on: bool) -> None:
        if self._frequent and on != self._notes_frequent:
            self._notes_frequent = on
            for options, original, ours in self._frequent:
                options.__init__ = ours if on else original

    def add_to(self, recorded: Sequence[Entry], group: str, members: Sequence[int]) -> None:
        """`recorded` are the entries of one group, oldest first."""
        notes = [note for note in (*self._notes, *self._notes_of_splits) if note.group == group]
        if not (notes and members and recorded):
            return
        notes.sort(key=lambda note: note.at_ns)
        times = [note.at_ns for note in notes]
        # The note before the oldest entry may be that of one which the recorder has lost.
        previous_ns = recorded[0]["time_created_ns"] if recorded[0]["collective_seq_id"] > 1 else 0
        for entry in recorded:
            created_ns = entry["time_created_ns"]
            note = notes[max(bisect.bisect_right(times, created_ns) - 1, 0)]
            if max(previous_ns, created_ns - _ISSUED_WITHIN_NS) < note.at_ns <= created_ns:
                entry.update(_fields(note, entry, members) if note.op == entries.op_of(entry) else {})
            previous_ns = created_ns

    def _noting(self, original: Any, function: str, op: str, names: Sequence[str]) -> Any:
        notes = self._notes_of_splits if op == "all_to_all" else self._notes

        def init(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            try:
                caller = sys._getframe(1)
                if caller.f_code.co_name.startswith(function):
                    variables = caller.f_locals
                    group = "0" if variables["group"] is None else variables["group"].group_name
                    notes.append(_Note(time.time_ns(), group, op, {name: _copy(variables[name]) for name in names}))
            except (LookupError, AttributeError, TypeError, ValueError):
                return  # It is another torch than we know. An exception of a signal handler's goes through.

        return init


def _copy(value: Any) -> Any:
    """Plain numbers only: a list may be changed later, and reading a tensor would wait for its GPU."""
    if isinstance(value, list | tuple):
        plain = len(value) <= MAX_SPLITS and all(map(_is_number, value))
        return list(map(int, value)) if plain else None
    if type(value).__name__ in ("ReduceOp", "RedOpType"):
        return getattr(value, "op", value)
    return int(value) if _is_number(value) else None


def _is_number(value: Any) -> bool:
    return type(value) is int or (type(value).__module__ == "numpy" and value.ndim == 0)


def _fields(note: _Note, entry: Entry, members: Sequence[int]) -> Entry:
    values = note.values
    if note.op != "all_to_all":
        root, operator = values.get("group_src", values.get("group_dst")), values.get("op")
        fields: Entry = {"root": members[root]} if root is not None and root in range(len(members)) else {}
        return fields | ({} if operator is None else {"operator": _name_of(operator)})
    sides = zip(values.values(), (entry["input_sizes"], entry["output_sizes"]), strict=True)
    sends, expects = (_elements(splits, shapes, members) for splits, shapes in sides)
    return {"sends": sends, "expects": expects} if sends and expects else {}


@functools.lru_cache(maxsize=32, typed=True)  # Torch is slow to name one.
def _name_of(operator: Any) -> str:
    return str(getattr(operator, "name", "")).removeprefix("PREMUL_")  # Each rank has a factor of its own.


def _elements(splits: list[int] | None, shapes: list[list[int]], members: Sequence[int]) -> list[int]:
    """For each member, lowest rank first. Empty unless the splits fit the recorded tensor."""
    if splits is None or len(shapes) != 1 or not shapes[0] or len(members) > MAX_SPLITS:
        return []
    rows, *row = shapes[0]
    splits = splits or [rows // len(members)] * len(members)
    if len(splits) != len(members) or sum(splits) != rows or min(splits) < 0:
        return []
    return [count * math.prod(row) for _, count in sorted(zip(members, splits, strict=True))]
