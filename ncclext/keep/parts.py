"""The header that makes each part of a snapshot a safetensors file, so that an agent can store it unread."""

from __future__ import annotations

import json
import struct
from collections.abc import Sequence
from typing import NamedTuple

import torch

_ALIGNMENT = 256
_REST = "(layout and plain values)"
_ROOM_FOR_NUMBERS = 64
_DTYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.uint16: "U16",
    torch.int16: "I16",
    torch.uint32: "U32",
    torch.int32: "I32",
    torch.uint64: "U64",
    torch.int64: "I64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}


class Listed(NamedTuple):
    """One tensor, as a header lists it."""

    name: str
    dtype: torch.dtype
    shape: torch.Size
    stride: tuple[int, ...]
    notes: dict[str, object]


class Header:
    """For tensors that follow it without gaps. That of a private part also lists the bytes that come after those."""

    def __init__(self, tensors: Sequence[Listed], *, is_private: bool) -> None:
        rows: dict[str, object] = {}
        notes, self._data_size = {"format": "pt"}, 0
        for number, tensor in enumerate(tensors):
            name = f"{tensor.name}#{number}" if tensor.name in rows or tensor.name in notes else tensor.name
            size = tensor.shape.numel() * tensor.dtype.itemsize
            dtype, shape, more = _as_stored(tensor, size)
            rows[name] = _row(dtype, shape, self._data_size, size)
            self._data_size += size
            if more := tensor.notes | more:
                notes[name] = json.dumps(more)
        self._text = json.dumps({"__metadata__": notes, **rows}, separators=(",", ":"))
        self._is_private = is_private
        room = len(json.dumps({_REST: _row("U8", [0], 0, 0)})) + _ROOM_FOR_NUMBERS if is_private else 0
        self.size = -(-(8 + len(self._text) + room) // _ALIGNMENT) * _ALIGNMENT

    def to_bytes(self, part_size: int) -> bytes:
        text, rest = self._text, part_size - self.size - self._data_size
        if self._is_private:
            text = f"{text[:-1]},{json.dumps({_REST: _row('U8', [rest], self._data_size, rest)})[1:]}"
        return struct.pack("<Q", self.size - 8) + text.encode().ljust(self.size - 8)


def _row(dtype: str, shape: list[int], start: int, size: int) -> dict[str, object]:
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, start + size]}


def _as_stored(tensor: Listed, size: int) -> tuple[str, list[int], dict[str, object]]:
    """The format has only some dtypes, and its tensors have their last dimension innermost."""
    dimensions, notes = list(range(len(tensor.shape))), dict[str, object]()
    long = [tensor.stride[each] for each in dimensions if tensor.shape[each] > 1]
    if size and long != sorted(long, reverse=True):
        dimensions.sort(key=lambda each: -tensor.stride[each])
        notes["dimensions"] = dimensions
    shape = [tensor.shape[each] for each in dimensions]
    if tensor.dtype in _DTYPES:
        return _DTYPES[tensor.dtype], shape, notes
    return "U8", [*shape, tensor.dtype.itemsize], notes | {"dtype": str(tensor.dtype).removeprefix("torch.")}
