"""Output that never blocks its writer: a full pipe or a frozen terminal must not stop supervision."""

from __future__ import annotations

import contextlib
import os
import select
import threading
from collections import deque
from collections.abc import Callable

_MAX_QUEUED_BYTES = 16 << 20
_ROOMY_BYTES = 1 << 20
_PIECE_BYTES = 1 << 16
_MAX_HELD_LINES = 100


class Console:
    """Writes to a descriptor from a thread. What the reader leaves beyond the limit is dropped and counted."""

    def __init__(self, fd: int) -> None:
        self.on_say: Callable[[str], None] = lambda _: None
        self._fd = fd
        self._changed = threading.Condition()
        self._queue: deque[bytes] = deque()
        self._queued = self._dropped = 0
        self._said: set[str] = set()
        self._held: list[str] | None = None
        threading.Thread(target=self._drain, name=f"console-{fd}", daemon=True).start()

    @property
    def unwritten_bytes(self) -> int:
        return self._queued

    @property
    def has_room(self) -> bool:
        """For output that can wait elsewhere."""
        return self._queued < _ROOMY_BYTES

    def say(self, text: str) -> None:
        self.on_say(text)
        if self._held is None:
            self._write_line(text)
        else:
            self._held = [*self._held[1 - _MAX_HELD_LINES :], text]

    def hold_our_lines(self) -> None:
        """A debugger's prompt is on the terminal."""
        self._held = self._held or []

    def release_our_lines(self) -> None:
        held, self._held = self._held or [], None
        for text in held:
            self._write_line(f"while a debugger had the terminal: {text}")

    def say_once(self, text: str, key: str = "") -> None:
        if (key or text) not in self._said:
            self._said.add(key or text)
            self.say(text)

    def write(self, data: bytes, *, had_room: bool = False) -> None:
        with self._changed:
            if self._queued > _MAX_QUEUED_BYTES and not had_room:
                self._dropped += len(data)
                return
            if self._dropped:
                data = f"supervisor: dropped {self._dropped} bytes that nobody was reading\n".encode() + data
                self._dropped = 0
            self._queue.append(data)
            self._queued += len(data)
            self._changed.notify_all()

    def flush(self, patience_s: float) -> None:
        """Wait until all is written, or the reader has taken nothing for `patience_s`."""
        self.release_our_lines()
        with self._changed:
            while self._queued and self._changed.wait(patience_s):
                pass

    def _write_line(self, text: str) -> None:
        self.write(f"supervisor: {text}\n".encode(errors="backslashreplace"))

    def _drain(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._queue)
                data = self._queue.popleft()
            for start in range(0, len(data), _PIECE_BYTES):  # So that a slow reader is seen to read.
                piece = data[start : start + _PIECE_BYTES]
                with contextlib.suppress(OSError):
                    write_all(self._fd, piece)
                with self._changed:
                    self._queued -= len(piece)
                    self._changed.notify_all()


def write_all(fd: int, data: bytes) -> None:
    while data:
        try:
            data = data[os.write(fd, data) :]
        except BlockingIOError:  # Another process that shares the descriptor has made it non-blocking.
            select.select([], [fd], [])
