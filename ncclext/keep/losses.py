"""Follows whether the losses that a script commits are finite. Those on a GPU are read by our own thread, later."""

from __future__ import annotations

import math
import numbers
from collections import deque
from typing import Any, NamedTuple

import torch

from nccl_supervisor.ncclext.backends import cuda
from nccl_supervisor.ncclext.keep import dtensors

_MOST_UNREAD = 4096


class Streak(NamedTuple):
    """Losses in a row that were not finite."""

    first_step: int
    last_step: int
    length: int


class _Unread(NamedTuple):
    """A loss that is on a GPU, with the event that follows it, or one that is known not to be finite."""

    number: int
    step: int
    loss: Any = math.nan
    event: Any = None


def check_type(loss: object) -> None:
    if not isinstance(loss, torch.Tensor | numbers.Real):
        raise TypeError(f"commit() takes a tensor or a number as its loss, not a {type(loss).__name__}")


class Losses:
    """The losses that our thread has yet to read, and the last streak."""

    def __init__(self) -> None:
        self.streak = Streak(0, 0, 0)
        self._unread: deque[_Unread] = deque(maxlen=_MOST_UNREAD)
        self._count = 0
        self._last_bad = -1  # By `_count`, since a script may give a loss at only some of its steps.
        self._streams: dict[torch.device, Any] = {}

    @property
    def has_unread(self) -> bool:
        return bool(self._unread)

    def note(self, step: int, loss: Any) -> None:
        """On the script's thread."""
        self._count += 1
        if isinstance(loss, torch.Tensor):
            loss = dtensors.local(loss).detach()
            if loss.device.type not in ("cpu", "cuda") or loss.is_complex() or not loss.numel():
                return
            if loss.is_cuda:
                # The script or its CUDA graph may write the next loss into the same tensor.
                loss, event = loss.mean(dtype=torch.float32), torch.cuda.Event()  # type: ignore[no-untyped-call]
                event.record(torch.cuda.current_stream(loss.device))
                self._unread.append(_Unread(self._count, step, loss, event))
                return
            loss = loss.double().mean() if loss.dim() else loss
        if not math.isfinite(loss):
            self._unread.append(_Unread(self._count, step))

    def read(self, up_to_step: float = math.inf) -> None:
        """On our own thread. It does not wait for the GPU."""
        ready = [each for each in self._unread.copy() if each.step <= up_to_step]
        if any(each.event for each in ready):
            cuda.prepare_to_query_events()
        while ready and ready[-1].event and not ready[-1].event.query():  # A script's steps end in order.
            ready.pop()
        values = iter(self._values([each.loss for each in ready if each.event]))
        for each in ready:
            if each.event is None or not math.isfinite(next(values)):
                first, _, length = self.streak if each.number == self._last_bad + 1 else (each.step, 0, 0)
                self.streak, self._last_bad = Streak(first, each.step, length + 1), each.number
        while ready and self._unread and self._unread[0].number <= ready[-1].number:
            self._unread.popleft()

    def _values(self, losses: list[torch.Tensor]) -> list[float]:
        """On the script's stream, this would wait for all that it has queued since."""
        if not losses:
            return []
        device = losses[0].device
        if device not in self._streams:
            self._streams[device] = torch.cuda.Stream(device)  # type: ignore[no-untyped-call]
        with torch.cuda.stream(self._streams[device]):
            return torch.stack([loss if loss.device == device else loss.to(device) for loss in losses]).tolist()
