"""The roots and operators that a script gives to torch.distributed. The Flight Recorder leaves them out."""

from __future__ import annotations

import functools
import sys
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from nccl_supervisor.ncclext.backends import entries, tracepoints
from nccl_supervisor.ncclext.backends.base import GroupInfo
from nccl_supervisor.ncclext.backends.entries import Entry

MAX_CALLS = 2000  # As many as the recorder holds by default.

# By function: the operation that it is recorded as, and its name for the root.
_FUNCTIONS = {
    "all_reduce": ("all_reduce", ""),
    "reduce_scatter": ("reduce_scatter", ""),
    "reduce_scatter_single": ("reduce_scatter", ""),
    "reduce_scatter_tensor": ("reduce_scatter", ""),
    "reduce": ("reduce", "dst"),
    "gather": ("gather", "dst"),
    "broadcast": ("broadcast", "src"),
    "scatter": ("scatter", "src"),
}


class Call(NamedTuple):
    """The arguments as they were given. It holds no group and no tensor."""

    time_ns: int
    group: str
    op: str
    operator: Any
    root_name: str
    root: int | None
    root_in_group: int | None

    def text(self, members: Sequence[int]) -> str:
        """Such as "dst=0, op=SUM". Empty if one of them is not known."""
        root = members[self.root_in_group] if self.root_in_group in range(len(members)) else self.root  # type: ignore[index]
        if self.root_name and root is None:
            return ""
        return _text(self.root_name, root, self.operator)


class Arguments:
    """The last calls, and the tracepoints that note them."""

    def __init__(self) -> None:
        self._calls: deque[Call] = deque(maxlen=MAX_CALLS)
        self._is_on = False

    def turn(self, *, on: bool) -> None:
        if on != self._is_on:
            self._is_on = on
            for tracepoint in self._tracepoints:
                tracepoint.turn(on=on)

    def of(self, info: GroupInfo, recorded: Sequence[Entry]) -> Iterator[str]:
        return matched([call for call in self._calls.copy() if call.group == info.name], recorded, info.members)

    @functools.cached_property
    def _tracepoints(self) -> list[tracepoints.Tracepoint]:
        module = sys.modules["torch.distributed.distributed_c10d"]
        return [
            tracepoints.Tracepoint(getattr(module, function), functools.partial(self._note, *facts))
            for function, facts in _FUNCTIONS.items()
            if tracepoints.are_possible() and hasattr(module, function)
        ]

    def _note(self, op: str, root_name: str, given: Mapping[str, Any]) -> None:
        group, operator = given["group"], given.get("op")
        roots = (_whole(given.get(root_name)), _whole(given.get(f"group_{root_name}"))) if root_name else (None, None)
        name = "0" if group is None else group.group_name
        self._calls.append(Call(time.time_ns(), name, op, getattr(operator, "op", operator), root_name, *roots))


def matched(calls: Sequence[Call], recorded: Sequence[Entry], members: Sequence[int]) -> Iterator[str]:
    """For each of one group's entries: the arguments of the last call since the entry before it, if there is one."""
    index = 0
    for number, entry in enumerate(recorded):
        call = None
        while index < len(calls) and calls[index].time_ns <= entry["time_created_ns"]:
            call, index = calls[index], index + 1
        # What came before the first entry is lost, so the last call may be that of an earlier one.
        is_its_own = call is not None and call.op == entries.op_of(entry) and (number or entry["collective_seq_id"] < 2)
        yield call.text(members) if call and is_its_own else ""


@functools.lru_cache(maxsize=256, typed=True)  # Torch is slow to name an operator.
def _text(root_name: str, root: int | None, operator: Any) -> str:
    name = getattr(operator, "name", "").removeprefix("PREMUL_")  # Each rank has a factor of its own.
    return ", ".join(filter(None, [root_name and f"{root_name}={root}", name and f"op={name}"]))


def _whole(root: object) -> int | None:
    return root if isinstance(root, int) else None  # To read a tensor would sync with the GPU.
