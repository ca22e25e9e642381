"""One snapshot: the part that a commit does, and the part that our own thread does afterwards.

A snapshot is one moment. What may change soon is copied at the commit, in the order of the script's stream. The rest is
copied later or not again, and is watched. If it does change, the snapshot is void and the next one knows better.
"""

from __future__ import annotations

import time
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from nccl_supervisor.ncclext.backends import cuda
from nccl_supervisor.ncclext.keep import cores, replicas, tree
from nccl_supervisor.ncclext.keep.buffer import Buffer, snapshot_size
from nccl_supervisor.ncclext.keep.gpu_copy import LateCopy, StepGuard, mark
from nccl_supervisor.ncclext.keep.layout import Entry, Layout, flat
from nccl_supervisor.ncclext.shared.keep_messages import Part, ReplicaSum

_LATE_COPY_S = 0.0015  # What events cannot show: a script's `.item()` queues behind a batch, and we take the GIL.


class VoidError(Exception):
    """A tensor was not what it seemed. The next snapshot allows for that."""


class PoisonError(Exception):
    """The state cannot be trusted."""


class NotFiniteError(PoisonError):
    """Weights or optimizer state are no longer finite."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is not finite")
        self.name = name


@dataclass
class Lessons:
    """What earlier snapshots have shown about tensors, by name."""

    restless: set[str] = field(default_factory=set)  # They change outside an optimizer's step.
    masks: set[str] | None = None  # Weights that held infinities in the job's first snapshot. None before that.


@dataclass
class Cost:
    """How long one snapshot has held up training."""

    seconds: float = 0.0
    spans: list[list[tuple[Any, Any]]] = field(default_factory=list)  # Events on the script's stream.

    def total_s(self) -> float:
        spans = (span for some in self.spans for span in some)
        return self.seconds + sum(float(start.elapsed_time(end)) for start, end in spans if end.query()) / 1000


class Snapshot:
    """A state that has been taken apart, and its copies under way."""

    def __init__(self, layout: Layout, parts: tree.Parts, lessons: Lessons) -> None:
        self.layout = layout
        self.begun_at = time.time()
        self.cost = Cost()
        self.replica_sets: Sequence[replicas.ReplicaSet] = ()
        self.replica_sums: list[ReplicaSum] = []  # Once it is finished.
        self.buffer: Buffer | None = None  # Set once copies have begun.
        self._parts = parts
        self._lessons = lessons
        self._plains = b""
        self._marks: list[Any] = []
        self._late: LateCopy | None = None
        self._stream: Any = None
        self._frozen: dict[Entry, object] = {}  # With its key in `Buffer.frozen`.
        self._sums: dict[object, int] = {}  # Of those that the buffer held already.

    # On the script's thread

    def begin(self, buffer: Buffer, guard: StepGuard, side_stream: Any) -> None:
        layout, tensors, views = self.layout, self._parts.tensors, buffer.views(self.layout)
        self._stream = side_stream
        self._frozen = {each: _frozen_key(each, tensors[each.leaf]) for each in layout.frozen}
        self._sums, buffer.frozen = buffer.frozen, {}
        now = [*layout.at_commit, *(entry for entry, key in self._frozen.items() if key not in self._sums)]
        for on_gpu in (True, False):
            if leaves := [entry.leaf for entry in now if (entry.place.device.type == "cuda") == on_gpu]:
                targets, sources = [views[leaf] for leaf in leaves], [tensors[leaf] for leaf in leaves]
                torch._foreach_copy_(targets, sources, non_blocking=on_gpu)
        if layout.late:
            self._late = LateCopy(layout, tensors, views, side_stream)
            guard.copy = weakref.ref(self._late)
            self.cost.spans.append(self._late.spans)
        self._marks = [mark(torch.cuda.current_stream(gpu)) for gpu in layout.gpus]
        self.buffer = buffer

    # On our own thread

    def await_copies(self) -> None:
        """The CPU may be steps ahead of the GPU. Behind a collective that hangs, this lasts until the abort."""
        if self.layout.gpus:
            cuda.prepare_to_query_events()
            torch.cuda.set_device(self.layout.gpus[0])
        for each in self._marks:
            each.synchronize()
        if self._late:
            self.cost.seconds += _LATE_COPY_S
            late, self._late = self._late, None
            self._void_if_any(late.run())

    def size(self) -> int:
        if not self._plains:
            began = time.thread_time()  # This holds the GIL.
            self._plains = tree.to_bytes((self._parts.plains, sorted(self._lessons.masks or ())))
            self.cost.seconds += time.thread_time() - began
        return snapshot_size(self.layout, self._plains)

    def finish(self, buffer: Buffer) -> tuple[int, list[Part]]:
        """Returns the checksum and the parts."""
        with cores.spread(self.layout.size, beside_training=True):
            was_there = [entry for entry, key in self._frozen.items() if key in self._sums]
            sums = zip(was_there, self._live_sums(was_there), strict=True)
            self._void_if_any([entry.name for entry, total in sums if total != self._sums[self._frozen[entry]]])
            self._refuse_poison(buffer)
            self.replica_sums = replicas.replica_sums(self.replica_sets, buffer)
            unchanged = self.layout.frozen_size if len(was_there) == len(self._frozen) else 0
            finished = buffer.finish(self.layout, self._plains, unchanged)
            views = buffer.views(self.layout)
            buffer.frozen = {
                key: self._sums[key] if key in self._sums else int(_word_sum(views[entry.leaf]))
                for entry, key in self._frozen.items()
            }
        return finished

    def _live_sums(self, entries: Sequence[Entry]) -> list[int]:
        with torch.cuda.stream(self._stream):
            sums = [_word_sum(self._parts.tensors[entry.leaf]) for entry in entries]
            return torch.stack(sums).tolist() if sums else []

    def _void_if_any(self, changed: Sequence[str]) -> None:
        if changed:
            self._lessons.restless.update(changed)
            raise VoidError

    def _refuse_poison(self, buffer: Buffer) -> None:
        is_first, views = self._lessons.masks is None, buffer.views(self.layout)
        self._lessons.masks = self._lessons.masks or set()
        runs = (buffer.bytes[start:end].view(dtype) for dtype, start, end in self.layout.finite_runs)
        if all(map(_seems_finite, runs)):
            return
        suspects = (entry for entry in self.layout.entries if entry.role.must_be_finite)
        bad = [entry for entry in suspects if not views[entry.leaf].isfinite().all()]
        if bad and is_first and all(entry.role.is_weight and not views[entry.leaf].isnan().any() for entry in bad):
            self._lessons.masks = {entry.name for entry in bad}
            raise VoidError
        if bad:
            raise NotFiniteError(min(bad, key=lambda entry: (not entry.role.is_weight, entry.leaf)).name)


def _seems_finite(run: torch.Tensor) -> bool:
    """Finite numbers can have an infinite sum, but those of float16 often do."""
    summary = torch.stack(list(run.aminmax())) if run.dtype == torch.float16 else run.sum()
    return bool(summary.isfinite().all())


def _frozen_key(entry: Entry, tensor: torch.Tensor) -> object:
    return entry.place, tensor.data_ptr(), tensor._version


def _word_sum(tensor: torch.Tensor) -> torch.Tensor:
    """Exact, and so the same on a GPU and on the host."""
    return flat(tensor).view(torch.int64).sum()
