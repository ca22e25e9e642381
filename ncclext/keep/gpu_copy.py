"""Copies weights and optimizer state off the GPU while the next step runs, and makes the next optimizer step wait.

The copy is queued a little at a time. A script's `loss.item()` waits for whatever is queued before it, on any stream.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch

from nccl_supervisor.ncclext.keep.layout import Layout, flat

_BATCH_BYTES = 1 << 25

Batch = tuple[list[torch.Tensor], list[torch.Tensor]]


def mark(stream: Any) -> Any:
    """An event that can be waited for without spinning."""
    event = torch.cuda.Event(enable_timing=True, blocking=True)  # type: ignore[no-untyped-call]
    event.record(stream)
    return event


class LateCopy:
    """One snapshot's tensors that can wait, and the evidence of whether they did. Two threads share it."""

    def __init__(
        self, layout: Layout, tensors: Sequence[torch.Tensor], views: Mapping[int, torch.Tensor], stream: Any
    ) -> None:
        """On the script's thread, at the commit."""
        self.spans: list[tuple[Any, Any]] = []  # In which the script's stream has waited for the copy.
        self.failure: Exception | None = None
        self._layout = layout
        self._tensors = tensors
        self._stream = stream
        self._lock = threading.Lock()
        self._batches = _batches((views[entry.leaf], tensors[entry.leaf]) for entry in layout.late)
        self._done: Any = None
        self._versions = self._read_versions()
        self._edited: list[str] | None = None
        # An edit through `.data`, or by a replayed graph, leaves the version alone.
        self._norms_before = self._norms_after = self._norms()
        stream.wait_stream(torch.cuda.current_stream(stream.device))

    def run(self) -> list[str]:
        """On our own thread. Returns the names of the tensors that have changed under the copy."""
        while queued := self._queue(everything=False):
            queued.synchronize()
        self._done.synchronize()
        self._note_edits()
        if self.failure:
            raise self.failure
        changed = list(self._edited or ())
        with torch.cuda.stream(self._stream):
            for dtype, weights in self._layout.late_weights.items():
                norms = torch.stack([*self._norms_before[dtype], *self._norms_after[dtype]]).cpu().nan_to_num()
                differing = torch.ne(*norms.chunk(2)).nonzero().flatten().tolist()
                changed += (weights[index].name for index in differing)
        return changed

    def hold_back(self) -> None:
        """On the script's thread: what it queues from now on runs after the copy."""
        try:
            if self._edited is None:
                stream = torch.cuda.current_stream(self._stream.device)
                began = mark(stream)
                self._queue(everything=True)
                stream.wait_event(self._done)
                self.spans.append((began, mark(stream)))
                self._note_edits()
        except Exception as error:
            self.failure = error

    def _queue(self, *, everything: bool) -> Any:
        """The event after one batch, or None once all are queued."""
        with self._lock, torch.cuda.stream(self._stream), torch.no_grad():
            for targets, sources in self._batches:
                torch._foreach_copy_(targets, sources, non_blocking=True)
                if not everything:
                    return mark(self._stream)
            if self._done is None:
                self._norms_after = self._norms()
                self._done = mark(self._stream)
        return None

    def _note_edits(self) -> None:
        with self._lock:
            if self._edited is None:
                rows = zip(self._layout.late, self._versions, self._read_versions(), strict=True)
                self._edited = [entry.name for entry, before, now in rows if before != now]

    def _read_versions(self) -> list[int]:
        return [self._tensors[entry.leaf]._version for entry in self._layout.late]

    def _norms(self) -> dict[torch.dtype, Sequence[torch.Tensor]]:
        return {
            dtype: torch._foreach_norm(
                [self._tensors[entry.leaf] for entry in weights], 1, dtype=torch.promote_types(dtype, torch.float32)
            )
            for dtype, weights in self._layout.late_weights.items()
        }


def _batches(pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> Iterator[Batch]:
    batch: Batch = [], []
    size = 0
    for target, source in pairs:
        pieces = [(target, source)]
        if source.nbytes > _BATCH_BYTES:
            count = _BATCH_BYTES // source.itemsize
            pieces = list(zip(flat(target).split(count), flat(source).split(count), strict=True))  # type: ignore[no-untyped-call]
        for target_piece, source_piece in pieces:
            if size + source_piece.nbytes > _BATCH_BYTES:
                yield batch
                batch, size = ([], []), 0
            batch[0].append(target_piece)
            batch[1].append(source_piece)
            size += source_piece.nbytes
    if batch[0]:
        yield batch


class StepGuard:
    """A hook before the step of each kept optimizer on a GPU, and the copy that such a step has to wait for."""

    def __init__(self) -> None:
        self.copy: Callable[[], LateCopy | None] = lambda: None  # A weak reference: a copy holds the script's tensors.
        self._hooked: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._announced: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self._captured: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()

    def watch(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._hooked and hasattr(optimizer, "_optimizer_step_pre_hooks"):
            self._hooked.add(optimizer)
            optimizer.register_step_pre_hook(torch.compiler.disable(self._before_step))  # type: ignore[no-untyped-call]

    def covers(self, optimizer: torch.optim.Optimizer) -> bool:
        """A CUDA graph replays a step without its hooks."""
        return optimizer in self._announced and optimizer not in self._captured

    def _before_step(self, optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> Any:
        if torch.cuda.is_current_stream_capturing():
            self._captured.add(optimizer)
            return None
        self._announced.add(optimizer)
        if (copy := self.copy()) is None:
            return None
        closure = kwargs.get("closure", args[1] if len(args) == 2 else None)
        if closure is None or not type(optimizer).__module__.startswith("torch.optim."):
            copy.hold_back()
            return None

        def closure_then_wait() -> object:
            """Lightning runs the whole forward and backward pass in here. Torch's own optimizers write only later."""
            loss = closure()
            copy.hold_back()
            return loss

        return args[:1], {**kwargs, "closure": closure_then_wait}
