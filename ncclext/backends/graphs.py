"""Counts the collectives that CUDA graphs replay. A capture counts as issuing them, and a replay leaves no record."""

from __future__ import annotations

import gc
import sys
import weakref
from collections import Counter
from collections.abc import Mapping
from typing import Any

from nccl_supervisor.ncclext.backends import c10d, tracepoints
from nccl_supervisor.ncclext.backends.base import GroupState


class Graphs:
    """The collectives in each live graph, and by how many each group's own count is off. Both are by group name."""

    def __init__(self) -> None:
        self._is_listening = False
        self._before_capture: dict[str, int] = {}
        self._captured: weakref.WeakKeyDictionary[Any, dict[str, int]] = weakref.WeakKeyDictionary()
        self._uncounted: Counter[str] = Counter()

    def listen(self) -> None:
        """Called at each poll, so it has done its work long before a script has a GPU to capture on."""
        if not self._is_listening and (graph := _graph_class()) and tracepoints.are_possible():
            self._is_listening = True
            listeners = {"capture_begin": self._note_begin, "capture_end": self._note_end, "replay": self._note_replay}
            for method, listener in listeners.items():
                tracepoints.add(getattr(graph, method), listener)

    def launched(self, state: GroupState) -> int | None:
        """None unless a graph has captured one of the group's collectives."""
        if state.info.name in self._uncounted and state.info.backend.on_gpu:
            return max(state.sequence_number + self._uncounted[state.info.name], 0)
        return None

    def may_be_unseen(self) -> bool:
        """The script has graphs, and we cannot tell what is in them. This goes through all of Python's objects."""
        graph = _graph_class()
        if self._is_listening or graph is None:
            return False
        return any(issubclass(type(each), graph) for each in gc.get_referrers(graph, *graph.__subclasses__()))

    # On the script's threads

    def _note_begin(self, _arguments: Mapping[str, Any]) -> None:
        self._before_capture = c10d.nccl_sequence_numbers()

    def _note_end(self, arguments: Mapping[str, Any]) -> None:
        numbers = c10d.nccl_sequence_numbers().items()
        counts = {name: count for name, now in numbers if (count := now - self._before_capture.get(name, 0)) > 0}
        self._captured[arguments["self"]] = counts
        self._uncounted.subtract(counts)

    def _note_replay(self, arguments: Mapping[str, Any]) -> None:
        for name, count in self._captured[arguments["self"]].items():
            self._uncounted[name] += count


def _graph_class() -> Any:
    return getattr(sys.modules.get("torch.cuda.graphs"), "CUDAGraph", None)
