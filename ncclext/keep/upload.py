"""Copies a snapshot's tensors out of its buffer.

To pin the whole buffer takes longer than the copy, and a copy from unpinned memory runs on one core. So the cores fill
two small pinned buffers in turn, while the GPU empties the other.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from nccl_supervisor.ncclext.keep.buffer import Buffer
from nccl_supervisor.ncclext.keep.layout import Place, flat

_WINDOW_BYTES = 1 << 25


def fill(buffer: Buffer, pairs: Sequence[tuple[Place, torch.Tensor]]) -> None:
    """Each tensor has the strides of its place, and the places are in the order of their offsets."""
    by_device: dict[torch.device, list[tuple[Place, torch.Tensor]]] = {}
    for place, tensor in pairs:
        if place.size:
            by_device.setdefault(tensor.device, []).append((place, tensor))
    for device, some in by_device.items():
        if device.type == "cuda" and sum(place.size for place, _ in some) > 2 * _WINDOW_BYTES:
            _fill_through_windows(buffer, some, torch.cuda.current_stream(device))
        else:
            torch._foreach_copy_([tensor for _, tensor in some], [buffer.view(place) for place, _ in some])


def _fill_through_windows(buffer: Buffer, pairs: Sequence[tuple[Place, torch.Tensor]], stream: Any) -> None:
    pieces: dict[int, list[tuple[int, torch.Tensor]]] = {}  # By window: where in it each piece begins.
    for place, tensor in pairs:
        whole, done = flat(tensor).view(torch.uint8), 0
        while done < place.size:
            number, start = divmod(place.offset + done, _WINDOW_BYTES)
            size = min(place.size - done, _WINDOW_BYTES - start)
            pieces.setdefault(number, []).append((start, whole if size == place.size else whole[done : done + size]))
            done += size
    windows = [torch.empty(_WINDOW_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True) for _ in range(2)]
    emptied: list[Any] = [None, None]
    for count, (number, some) in enumerate(pieces.items()):
        window, part = windows[count % 2], buffer.bytes[number * _WINDOW_BYTES :][:_WINDOW_BYTES]
        if emptied[count % 2]:
            emptied[count % 2].synchronize()
        window[: part.numel()].view(torch.int64).copy_(part.view(torch.int64))
        sources = [window[start : start + piece.numel()] for start, piece in some]
        torch._foreach_copy_([piece for _, piece in some], sources, non_blocking=True)
        emptied[count % 2] = stream.record_event()
    stream.synchronize()
