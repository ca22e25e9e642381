"""The worker's end of its connection for kept state.

A main thread that stands in this file counts as waiting for the other ranks, so the file must not move.
"""

from __future__ import annotations

import array
import collections
import contextlib
import json
import mmap
import os
import select
import socket
import time

from nccl_supervisor.ncclext.runtime.channel import Channel
from nccl_supervisor.ncclext.shared.keep_messages import COUNTER_BYTES, FILES, FIRST_VERSION, KeepAnswer, KeepNews
from nccl_supervisor.ncclext.shared.messages import FOR_KEEPING

_GREETING_S = 10.0
_POLL_S = 0.002
_MAX_FILES = 16


class Link:
    """The socket, what has come on it, and the counter. One thread uses it at a time."""

    def __init__(self, channel: Channel) -> None:
        """Raises OSError or EOFError if the agent is away."""
        self._socket = channel.open_another(FOR_KEEPING)
        self._unread = b""
        self._files: collections.deque[int] = collections.deque()
        greeting, files = self.receive(_GREETING_S)
        if "holds" not in greeting:
            raise EOFError
        self.holds = greeting["holds"]
        self.counter = memoryview(mmap.mmap(files[0], COUNTER_BYTES)).cast("d")
        os.close(files[0])

    def send(self, news: KeepNews) -> None:
        with contextlib.suppress(OSError):  # `receive` finds out that the agent has gone.
            self._socket.sendall(json.dumps(news).encode() + b"\n", socket.MSG_NOSIGNAL)

    def receive(self, timeout_s: float | None, wake: socket.socket | None = None) -> tuple[KeepAnswer, list[int]]:
        """The next line and its files, which the caller must close. Empty after the timeout or a wake-up."""
        poller = select.poll()
        for source in filter(None, (self._socket, wake)):
            poller.register(source, select.POLLIN)
        while b"\n" not in self._unread:
            if self._socket.fileno() not in dict(poller.poll(None if timeout_s is None else timeout_s * 1000)):
                return {}, []
            self._read()
        line, _, self._unread = self._unread.partition(b"\n")
        answer: KeepAnswer = json.loads(line)
        count = sum(FILES.get(key, 0) for key in answer)
        if count > len(self._files):
            raise OSError("the process has too many open files")
        return answer, [self._files.popleft() for _ in range(count)]

    def close(self) -> None:
        self._socket.close()

    def _read(self) -> None:
        files = array.array("i")
        try:
            space = socket.CMSG_SPACE(_MAX_FILES * files.itemsize)
            data, extras, _, _ = self._socket.recvmsg(1 << 16, space, socket.MSG_CMSG_CLOEXEC)
        except ConnectionError:
            raise EOFError from None
        if not data:
            raise EOFError
        for _, _, payload in extras:
            files.frombytes(payload)
        self._files.extend(files)
        self._unread += data


def can_keep(channel: Channel) -> bool:
    return channel.version >= FIRST_VERSION


def await_version(channel: Channel) -> None:
    """Our other thread may only just be greeting the agent. One of version 1 never answers."""
    deadline = time.monotonic() + _GREETING_S
    while channel.version == 1 and not channel.was_refused and time.monotonic() < deadline:
        time.sleep(_POLL_S)
