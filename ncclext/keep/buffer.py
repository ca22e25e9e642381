"""One of the agent's files, mapped into this process.

A snapshot in it is the tensors, the layout's description, the plain values, and a trailer that says where those are.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Callable

import torch

from nccl_supervisor.ncclext.backends import cuda
from nccl_supervisor.ncclext.keep.layout import Layout, Place

_TRAILER = struct.Struct("qqq")
_BLOCK_BYTES = 1 << 16
_TOUCH_BYTES = 1 << 28

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long


def snapshot_size(layout: Layout, plains: bytes) -> int:
    return whole_blocks(layout.size + len(layout.description) + len(plains) + _TRAILER.size)


def whole_blocks(size: int) -> int:
    return -(-size // _BLOCK_BYTES) * _BLOCK_BYTES


class Buffer:
    """The mapping, which lasts as long as any tensor in it, and what is known of the last snapshot that went there."""

    def __init__(self, file: int, size: int) -> None:
        # Python's own mmap would hold a descriptor, and the GIL while it unmaps.
        address = _libc.mmap(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file, 0)
        if address == -1:
            raise OSError(ctypes.get_errno(), f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
        _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTFORK)  # For a loader's workers.
        memory = (ctypes.c_char * size).from_address(address)
        self.size = size
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self.frozen: dict[object, int] = {}  # The sum of each frozen weight in it, by its place, address and version.
        self._mapping = _Mapping(address, size)
        self._typed: dict[torch.dtype, torch.Tensor] = {}
        self._views: tuple[Layout | None, dict[int, torch.Tensor]] = None, {}
        self._block_sums = b""
        weakref.finalize(memory, self._mapping.end).atexit = False

    def touch(self, is_wanted: Callable[[], bool]) -> None:
        """Has the kernel provide the pages now, and not during a commit. It only reads: a snapshot may be there."""
        for start in range(0, self.size, _TOUCH_BYTES):
            if is_wanted():
                self.bytes[start : start + _TOUCH_BYTES].view(torch.int64).sum()

    def pin(self) -> None:
        """Without this, copies from a GPU still work, but they hold up training and so are taken less often."""
        self._mapping.is_pinned = self._mapping.is_pinned or cuda.pin(self._mapping.address, self.size)

    def typed(self, dtype: torch.dtype) -> torch.Tensor:
        if dtype not in self._typed:
            self._typed[dtype] = self.bytes.view(dtype)
        return self._typed[dtype]

    def view(self, place: Place) -> torch.Tensor:
        return self.typed(place.dtype).as_strided(place.shape, place.stride, place.offset // place.dtype.itemsize)

    def views(self, layout: Layout) -> dict[int, torch.Tensor]:
        """By leaf."""
        if self._views[0] is not layout:
            self._views = layout, {entry.leaf: self.view(entry.place) for entry in layout.entries}
        return self._views[1]

    def write_rest(self, layout: Layout, plains: bytes) -> int:
        """Returns the snapshot's size."""
        size, rest = snapshot_size(layout, plains), layout.description + plains
        trailer = _TRAILER.pack(layout.size, len(layout.description), len(plains))
        ctypes.memmove(self._mapping.address + layout.size, rest, len(rest))
        ctypes.memmove(self._mapping.address + size - len(trailer), trailer, len(trailer))
        return size

    def read_rest(self) -> tuple[bytes, bytes]:
        """The description and the plain values, of a snapshot that fills the mapping."""
        address = self._mapping.address
        start, described, plain = _TRAILER.unpack(ctypes.string_at(address + self.size - _TRAILER.size, _TRAILER.size))
        return ctypes.string_at(address + start, described), ctypes.string_at(address + start + described, plain)

    def checksum(self, size: int, unchanged: int = 0) -> int:
        """Sums run at the speed of memory, which no hash does. The first `unchanged` bytes were summed last time."""
        known = self._block_sums[: unchanged // _BLOCK_BYTES * 8]
        words = self.bytes[len(known) // 8 * _BLOCK_BYTES : size].view(torch.int64)
        sums = words.view(-1, _BLOCK_BYTES // 8).sum(1)
        self._block_sums = known + ctypes.string_at(sums.data_ptr(), sums.nbytes)
        return zlib.crc32(self._block_sums)


class _Mapping:
    """What has to be undone."""

    def __init__(self, address: int, size: int) -> None:
        self.address = address
        self.is_pinned = False
        self._size = size
        self._pid = os.getpid()

    def end(self) -> None:
        if os.getpid() == self._pid:  # In a forked child the address may mean something else by now.
            if self.is_pinned:
                cuda.unpin(self.address)
            _libc.munmap(ctypes.c_void_p(self.address), ctypes.c_size_t(self._size))
