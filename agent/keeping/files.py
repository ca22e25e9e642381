"""Anonymous files, and how their bytes are read and written a piece at a time.

Files in /dev/shm would be limited to 64 MB in Docker, and would outlive a crash of ours.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from nccl_supervisor.ncclext.shared import memfd

PIECE_BYTES = 1 << 19  # It stays in the processor's cache between its two copies.


class MemoryFile:
    """It is closed when the last thread lets go of it. Pages that nobody has touched take no memory."""

    def __init__(self, size: int) -> None:
        self.fd = memfd.create()
        weakref.finalize(self, os.close, self.fd).atexit = False
        self.is_being_read = False  # For --keep-dir, so no snapshot may go into it.
        os.ftruncate(self.fd, size)


class Extent(NamedTuple):
    """Where one part lies."""

    file: MemoryFile
    offset: int
    size: int

    @classmethod
    def alone(cls, size: int) -> Extent:
        return cls(MemoryFile(size), 0, size)

    def pieces(self) -> Iterator[memoryview]:
        """Each is valid until the next."""
        piece = memoryview(bytearray(min(self.size, PIECE_BYTES)))
        for done in range(0, self.size, PIECE_BYTES):
            wanted = piece[: self.size - done]
            if os.preadv(self.file.fd, [wanted], self.offset + done) < len(wanted):
                raise OSError("the part reaches beyond its buffer")
            yield wanted

    def fill(self, pieces: Iterable[memoryview]) -> None:
        offset = self.offset
        for piece in pieces:
            while piece:
                written = os.pwrite(self.file.fd, piece, offset)
                piece, offset = piece[written:], offset + written
