"""A snapshot's bytes, mapped into this process: one of the agent's files, or the files of its parts in a row.

Its last part ends with the layout's description, the plain values, and a trailer that says where those are.
"""

from __future__ import annotations

import ctypes
import hashlib
import mmap
import os
import struct
import weakref
import zlib
from collections.abc import Callable, Sequence

import torch

from nccl_supervisor.ncclext.backends import cuda
from nccl_supervisor.ncclext.keep.layout import Layout, Place
from nccl_supervisor.ncclext.shared.keep_messages import BLOCK_BYTES, Part, offsets, whole_blocks

_TRAILER = struct.Struct("<qqq")
_MAP_FIXED = 0x10
_TOUCH_BYTES = 1 << 28

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long


def snapshot_size(layout: Layout, plains: bytes) -> int:
    return whole_blocks(layout.size + len(layout.description) + len(plains) + _TRAILER.size)


class Buffer:
    """The mapping, which lasts as long as any tensor in it, and what is known of the last snapshot that went there."""

    def __init__(self, address: int, size: int) -> None:
        _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_DONTFORK)  # For a loader's workers.
        memory = (ctypes.c_char * size).from_address(address)
        self.size = size
        self.bytes = torch.frombuffer(memory, dtype=torch.uint8)
        self.frozen: dict[object, int] = {}  # The sum of each frozen weight in it, by its place, address and version.
        self._mapping = _Mapping(address, size)
        self._typed: dict[torch.dtype, torch.Tensor] = {}
        self._views: tuple[Layout | None, dict[int, torch.Tensor]] = None, {}
        self._sums: dict[tuple[int, int], tuple[bytes, str]] = {}  # Of each part, by its start and end.
        weakref.finalize(memory, self._mapping.end).atexit = False

    @classmethod
    def of_file(cls, file: int, size: int) -> Buffer:
        return cls(_map(None, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, file, 0), size)

    @classmethod
    def of_parts(cls, parts: Sequence[Part]) -> Buffer:
        """For reading only. It holds zeros until `map_part` gives it the parts."""
        size = offsets(part["size"] for part in parts)[-1]
        return cls(_map(None, size, mmap.PROT_READ, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0), size)

    def map_part(self, start: int, size: int, file: int, offset: int) -> None:
        _map(self._mapping.address + start, size, mmap.PROT_READ, mmap.MAP_PRIVATE | _MAP_FIXED, file, offset)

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

    def finish(self, layout: Layout, plains: bytes, unchanged: int) -> tuple[int, list[Part]]:
        """Writes all but the tensors. Returns the checksum and the parts. The first `unchanged` bytes are as before."""
        size, rest, address = snapshot_size(layout, plains), layout.description + plains, self._mapping.address
        trailer = _TRAILER.pack(layout.size, len(layout.description), len(plains))
        ending = rest.ljust(size - layout.size - len(trailer), b"\0") + trailer
        known, self._sums, parts = self._sums, {}, []
        for span in layout.spans:
            end, after = (size, ending) if span.kind == "PRIVATE" else (span.end, bytes(-span.end % BLOCK_BYTES))
            ctypes.memmove(address + span.start, span.header.to_bytes(end - span.start), span.header.size)
            ctypes.memmove(address + span.end, after, len(after))
            sums = known.get((span.start, end)) if end <= unchanged else None
            sums = self._sums[span.start, end] = sums or self._sum_part(span.start, end - span.start)
            parts.append(Part(kind=span.kind, name=span.name, size=end - span.start, digest=sums[1]))
        return zlib.crc32(b"".join(by_block for by_block, _ in self._sums.values())), parts

    def read(self, start: int, size: int) -> bytes:
        return ctypes.string_at(self._mapping.address + start, size)

    def read_rest(self) -> tuple[bytes, bytes]:
        """The description and the plain values, of a snapshot that fills the mapping."""
        start, described, plain = _TRAILER.unpack(self.read(self.size - _TRAILER.size, _TRAILER.size))
        if min(start, described, plain) < 0 or start + described + plain > self.size:
            raise ValueError("the snapshot's trailer points outside it")
        return self.read(start, described), self.read(start + described, plain)

    def checksum(self) -> int:
        """Of a snapshot that fills the mapping. Sums run at the speed of memory, which no hash does."""
        return zlib.crc32(_to_bytes(self._blocks(0, self.size).sum(1)))

    def digest(self, start: int, size: int) -> str:
        return self._sum_part(start, size)[1]

    def _sum_part(self, start: int, size: int) -> tuple[bytes, str]:
        """The sums of its blocks, and its digest. Those sums alone would take a shuffled block for the same one."""
        blocks = self._blocks(start, size)
        by_block = _to_bytes(blocks.sum(1))
        return by_block, hashlib.sha256(by_block + _to_bytes(blocks.sum(0))).hexdigest()[:32]

    def _blocks(self, start: int, size: int) -> torch.Tensor:
        return self.bytes[start : start + whole_blocks(size)].view(torch.int64).view(-1, BLOCK_BYTES // 8)


def _map(address: int | None, size: int, protection: int, flags: int, file: int, offset: int) -> int:
    """Python's own mmap would hold a descriptor, and the GIL while it unmaps."""
    mapped: int = _libc.mmap(address, size, protection, flags, file, offset)
    if mapped == -1:
        raise OSError(ctypes.get_errno(), f"cannot map {size:,} bytes: {os.strerror(ctypes.get_errno())}")
    return mapped


def _to_bytes(sums: torch.Tensor) -> bytes:
    return ctypes.string_at(sums.data_ptr(), sums.nbytes)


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
