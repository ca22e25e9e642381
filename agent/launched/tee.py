"""Copies one stream of a worker into its file, and line by line onto the console.

The worker never waits for the console. What the console has no room for yet is read back from the file later.
"""

from __future__ import annotations

import os
import select
from collections import deque
from collections.abc import Callable
from pathlib import Path

from nccl_supervisor.agent.runtime.console import Console, write_all

_CHUNK_BYTES = 1 << 16
_MAX_LINE_BYTES = 16 << 20  # A longer line is shown in pieces, between which other ranks' lines may come.
_MAX_UNFILED_BYTES = 16 << 20
_ROOM_POLL_MS = 20

Guard = Callable[[Path, Callable[[], None]], None]  # Runs a write to that path, and deals with its error.


class LogFile:
    """One log file. It is opened at the first write that succeeds, since the disk may have space again later."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.written: range | None = None  # Where the last write went, if it did.
        self._fd: int | None = None

    def write(self, data: bytes) -> None:
        self.written = None
        if self._fd is None:
            self._fd = os.open(self.path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o666)
        write_all(self._fd, data)
        end = os.lseek(self._fd, 0, os.SEEK_CUR)
        self.written = range(end - len(data), end)

    def read(self, part: range) -> bytes:
        try:
            return b"" if self._fd is None else os.pread(self._fd, len(part), part.start)
        except OSError:
            return b""

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)


class Lines:
    """Puts a prefix before each line, and holds a line back until it is whole."""

    def __init__(self, prefix: bytes, show: Callable[[list[bytes]], None]) -> None:
        self._prefix = prefix
        self._show = show
        self._held = bytearray()
        self._is_begun = False  # The line that is held has been shown in part.
        self._last_byte = b""

    def take(self, chunk: bytes) -> None:
        pieces, whole = chunk.splitlines(keepends=True), []
        if self._last_byte == b"\r" and chunk.startswith(b"\n"):
            whole.append(pieces.pop(0))
        self._last_byte = chunk[-1:]
        for piece in pieces:
            self._held += piece
            if (has_ended := piece.endswith((b"\n", b"\r"))) or len(self._held) >= _MAX_LINE_BYTES:
                whole.append((b"" if self._is_begun else self._prefix) + self._held)
                self._held, self._is_begun = bytearray(), not has_ended
        if whole:
            self._show(whole)

    def end(self) -> None:
        if self._held or self._is_begun:
            self.take(b"\n")


class Pump:
    """The pipe from one stream of a worker, and what has come through it and is not yet shown."""

    def __init__(self, source: int, log: LogFile, guard: Guard, console: Console, lines: Lines | None) -> None:
        self.unshown_bytes = 0
        self.lost_bytes = 0  # Neither the file nor our memory had room for them.
        self._source = source
        self._log = log
        self._guard = guard
        self._console = console
        self._lines = lines
        self._backlog: deque[range | bytes] = deque()  # Parts of the file, and what could not be written to it.
        self._unfiled_bytes = 0

    def run(self) -> None:
        self._guard(self._log.path, lambda: self._log.write(b""))
        poller, is_open = select.poll(), True
        poller.register(self._source, select.POLLIN)
        while is_open or self._backlog:
            if poller.poll((0 if self._console.has_room else _ROOM_POLL_MS) if self._backlog else None):
                if chunk := os.read(self._source, _CHUNK_BYTES):
                    self._take(chunk)
                else:
                    poller.unregister(self._source)
                    os.close(self._source)
                    is_open = False
            if self._backlog and self._console.has_room:
                self._catch_up()
        if self._lines:
            self._lines.end()
        self._guard(self._log.path, self._log.close)

    def _take(self, chunk: bytes) -> None:
        self._guard(self._log.path, lambda: self._log.write(chunk))
        if self._lines is None:
            return
        if not self._backlog and self._console.has_room:
            self._lines.take(chunk)
            return
        part, last = self._log.written, self._backlog[-1] if self._backlog else None
        if part and isinstance(last, range) and last.stop == part.start:
            self._backlog[-1] = range(last.start, part.stop)
        elif part or self._unfiled_bytes < _MAX_UNFILED_BYTES:
            self._backlog.append(part or chunk)
            self._unfiled_bytes += 0 if part else len(chunk)
        else:
            self.lost_bytes += len(chunk)
            return
        self.unshown_bytes += len(chunk)

    def _catch_up(self) -> None:
        assert self._lines is not None
        part = self._backlog.popleft()
        if isinstance(part, range):
            if rest := part[_CHUNK_BYTES:]:
                self._backlog.appendleft(rest)
            chunk = self._log.read(part := part[:_CHUNK_BYTES])
            self.lost_bytes += len(part) - len(chunk)  # Somebody has emptied the file.
        else:
            chunk, self._unfiled_bytes = part, self._unfiled_bytes - len(part)
        self._lines.take(chunk)
        self.unshown_bytes -= len(part)
        if self.lost_bytes and not self._backlog:
            self._console.say(f"dropped {self.lost_bytes} bytes of output that nobody was reading")
            self.lost_bytes = 0
