"""The worker's end of the socket to its agent. Nothing here blocks, whatever the agent does."""

from __future__ import annotations

import contextlib
import json
import os
import select
import socket
import threading

from nccl_supervisor.ncclext.runtime import outlets
from nccl_supervisor.ncclext.shared import versions
from nccl_supervisor.ncclext.shared.messages import (
    FOR_DUMPS,
    FOR_SIGNALS,
    OLDEST_VERSION,
    VERSION,
    AgentMessage,
    Hello,
    WorkerMessage,
)

_MAX_UNSENT_BYTES = 4 << 20


def connect(path: str, hello: Hello) -> socket.socket:
    hello = {"version": VERSION, "oldest_version": OLDEST_VERSION, **hello}
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.setblocking(False)
        connection.connect(path)
        connection.sendall(json.dumps(hello).encode() + b"\n", socket.MSG_NOSIGNAL)
    except OSError:
        connection.close()
        raise
    return connection


class ClosedError(Exception):
    """The script has closed our descriptors. Their numbers may mean its own files by now."""


class Channel:
    """The socket to the agent, its buffers and its version. Any thread may send and wake; one thread receives."""

    def __init__(self, path: str) -> None:
        self.version = 1  # Of the protocol, as agreed with the agent. One of version 1 never answers.
        self.was_refused = False  # Nobody listened at the last try.
        self._path = path
        self._hello: Hello | None = None
        self._socket: socket.socket | None = None
        self._lock = threading.RLock()  # A signal handler may send while the main thread does.
        self._unsent = bytearray()
        self._unread = b""
        self._wake_read, self._wake_write = socket.socketpair()
        self._wake_write.setblocking(False)

    def connect(self, hello: Hello) -> None:
        """Raises OSError if no agent listens."""
        self._hello = hello
        try:
            with self.open_another(FOR_DUMPS) as dumps:  # faulthandler writes a few bytes at a time and never retries.
                outlets.stacks().lend_to(dumps.fileno())
            self._socket = connect(self._path, hello)
        finally:
            self.was_refused = self._socket is None

    def open_another(self, purpose: str) -> socket.socket:
        """A blocking connection to the same agent, which belongs to the caller."""
        assert self._hello is not None
        another = connect(self._path, {**self._hello, "purpose": purpose})
        another.setblocking(True)
        return another

    def disconnect(self) -> None:
        with self._lock:
            if self._socket:
                self._socket.close()
            self._socket, self._unread, self.version = None, b"", 1
            self._unsent.clear()
        outlets.stacks().take_back()
        outlets.signals().take_back()

    @property
    def connected(self) -> bool:
        return self._socket is not None

    @property
    def backed_up(self) -> bool:
        return bool(self._unsent)

    def send(self, message: WorkerMessage) -> None:
        if self.version == 1:
            message = versions.for_version_1(message)
        line = json.dumps(message, separators=(",", ":")).encode() + b"\n"
        with self._lock:
            if self._socket and len(self._unsent) < _MAX_UNSENT_BYTES:
                self._unsent += line
            self._flush()

    def wake(self) -> None:
        with contextlib.suppress(OSError):
            self._wake_write.send(b".", socket.MSG_NOSIGNAL)

    def receive(self, timeout_s: float) -> list[AgentMessage]:
        """Wait for messages, a wake-up or the timeout. Raises EOFError when the agent goes."""
        poller = select.poll()
        poller.register(self._wake_read, select.POLLIN)
        if self._socket:
            poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        lines: list[bytes] = []
        for fd, events in poller.poll(max(timeout_s, 0) * 1000):
            if events & select.POLLNVAL:
                raise ClosedError
            if fd == self._wake_read.fileno():
                os.read(fd, 64)
            elif events == select.POLLOUT:
                with self._lock:
                    self._flush()
            else:
                *lines, self._unread = (self._unread + self._read()).split(b"\n")
        orders: list[AgentMessage] = [json.loads(line) for line in lines]
        for order in orders:
            if order.get("version", 0) >= 4:
                self._tell_of_signals()
            self.version = order.get("version", self.version)
        return orders

    def close(self) -> None:
        for end in filter(None, (self._socket, self._wake_read, self._wake_write)):
            with contextlib.suppress(OSError):
                end.close()

    def _tell_of_signals(self) -> None:
        with contextlib.suppress(OSError), self.open_another(FOR_SIGNALS) as signals:
            signals.setblocking(False)
            outlets.signals().lend_to(signals.fileno())

    def _read(self) -> bytes:
        with contextlib.suppress(OSError):
            if self._socket and (data := self._socket.recv(1 << 16)):
                return data
        raise EOFError

    def _flush(self) -> None:
        if self._socket is None:
            return
        try:
            # MSG_NOSIGNAL: a script may have given SIGPIPE its default action, which is to die.
            del self._unsent[: self._socket.send(bytes(self._unsent), socket.MSG_NOSIGNAL)]
        except BlockingIOError:
            pass
        except OSError:
            self._unsent.clear()
