"""The socket at which workers attach.

Plain sockets rather than asyncio's streams: those drop what is still unread as soon as a write fails, and a
worker's last words are often unread when we find that it has gone.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import socket
from collections.abc import Callable, Coroutine, Sequence
from pathlib import Path

from nccl_supervisor.ncclext.shared import versions
from nccl_supervisor.ncclext.shared.keep_messages import KeepAnswer
from nccl_supervisor.ncclext.shared.messages import (
    FOR_EXIT_REPORT,
    FOR_MESSAGES,
    MAX_LINE_BYTES,
    PURPOSES,
    AgentMessage,
    Hello,
)
from nccl_supervisor.proto.text import plain

_RETRY_S = 0.1


class Connection:
    """One socket to a worker, and the bytes that have come from it and are still unread."""

    def __init__(self, connected: socket.socket) -> None:
        self.version = 1  # Of the protocol, as agreed with the worker.
        self._socket = connected
        self._unread = bytearray()

    def send(self, message: AgentMessage | KeepAnswer, files: Sequence[int] = ()) -> None:
        # Short enough to go whole or not at all. A worker that reads nothing would find only stale requests.
        with contextlib.suppress(OSError):
            socket.send_fds(self._socket, [json.dumps(message).encode() + b"\n"], files)

    async def read(self) -> bytes:
        """Whatever has come. Empty at the end."""
        if not self._unread:
            await self._receive()
        data, self._unread = bytes(self._unread), bytearray()
        return data

    async def read_line(self) -> bytes:
        """Empty at the end, also if the worker was killed in the middle of a line."""
        while b"\n" not in self._unread:
            if len(self._unread) > MAX_LINE_BYTES:
                raise ValueError(f"a line is longer than {MAX_LINE_BYTES} bytes")
            if not await self._receive():
                return b""
        line, _, self._unread = self._unread.partition(b"\n")
        return bytes(line)

    async def _receive(self) -> bool:
        try:
            data = await asyncio.get_running_loop().sock_recv(self._socket, 1 << 16)
        except OSError:
            return False
        self._unread += data
        return bool(data)


class WorkerListener:
    """The listening socket, and a task for each connection. It agrees on a version before it hands one on."""

    def __init__(
        self,
        path: Path,
        serve: Callable[[Hello, Connection], Coroutine[None, None, None]],
        say_once: Callable[[str], None],
    ) -> None:
        self.path = path
        self._serve = serve
        self._say_once = say_once
        self._accepting: asyncio.Task[None] | None = None
        self._serving: set[asyncio.Task[None]] = set()

    def listen(self) -> None:
        """Call before each attempt: a cleaner of temporary folders may have removed the socket."""
        if self._accepting is None or not self.path.exists():
            if self._accepting:
                self._accepting.cancel()
            self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            listener = socket.socket(socket.AF_UNIX)
            listener.bind(str(self.path))
            self.path.chmod(0o600)
            listener.listen(1024)
            listener.setblocking(False)
            self._accepting = asyncio.create_task(self._accept(listener))

    def close(self) -> None:
        for task in filter(None, (self._accepting, *self._serving)):
            task.cancel()

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                try:
                    connected, _ = await asyncio.get_running_loop().sock_accept(listener)
                except OSError:  # Out of descriptors, for now.
                    await asyncio.sleep(_RETRY_S)
                    continue
                task = asyncio.create_task(self._greet(connected))
                self._serving.add(task)
                task.add_done_callback(self._serving.discard)

    async def _greet(self, connected: socket.socket) -> None:
        with connected:
            connection = Connection(connected)
            try:
                if line := await connection.read_line():
                    await self._admit(json.loads(line), connection)
            except (ValueError, TypeError, KeyError, AttributeError) as error:
                reason = plain(f"{type(error).__name__}: {error}")
                self._say_once(f"not watching a worker whose greeting we cannot read ({reason}). Training goes on.")

    async def _admit(self, hello: Hello, connection: Connection) -> None:
        try:
            connection.version = versions.agree(hello)
        except versions.VersionError as error:
            self._say_once(
                f"not watching some workers: {error}. Training goes on. Use one release for the agent and the trainer."
            )
            # If we hung up, a worker would come back at every poll. An exit reporter waits until we do.
            while hello.get("purpose") != FOR_EXIT_REPORT and await connection.read():
                pass
            return
        if hello["purpose"] == FOR_MESSAGES and "version" in hello:
            connection.send({"version": connection.version})
        if hello["purpose"] in PURPOSES:
            await self._serve(hello, connection)
