"""The agent's stream to the supervisor. It reconnects for as long as the agent lives."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from nccl_supervisor.proto.transport import CLIENT_OPTIONS
from nccl_supervisor.proto.v1.supervisor_pb2 import AgentMessage, SupervisorMessage
from nccl_supervisor.proto.v1.supervisor_pb2_grpc import SupervisorStub

_MAX_QUEUED = 256
_RETRY_S = 0.1


class Uplink:
    """Messages sent while the stream is down are dropped: `greet` says where we stand on each new one."""

    def __init__(self, target: str, greet: Callable[[], None], receive: Callable[[SupervisorMessage], None]) -> None:
        self._target = target
        self._greet = greet
        self._receive = receive
        self._queue: asyncio.Queue[AgentMessage] | None = None
        self._reading: asyncio.Task[None] | None = None

    def send(self, message: AgentMessage) -> None:
        if self._queue is None or self._reading is None:
            return
        if self._queue.qsize() < _MAX_QUEUED:
            self._queue.put_nowait(message)
        else:
            self._reading.cancel()  # The supervisor has stopped reading. A new stream loses nothing.

    async def run(self) -> None:
        async with grpc.aio.insecure_channel(self._target, options=CLIENT_OPTIONS) as channel:
            stub: Any = SupervisorStub(channel)  # The generated types describe the blocking flavour.
            while True:
                await channel.channel_ready()
                self._queue = asyncio.Queue()
                call = stub.Attach(_drain(self._queue))
                self._reading = asyncio.create_task(self._read(call))
                self._greet()
                try:
                    # A stopping server shows as any of several errors or as a clean end: all mean the same.
                    await asyncio.wait([self._reading])
                finally:
                    self._queue = None
                    self._reading.cancel()
                    call.cancel()
                await asyncio.sleep(_RETRY_S)

    async def _read(self, call: AsyncIterator[SupervisorMessage]) -> None:
        with contextlib.suppress(grpc.RpcError):
            async for message in call:
                self._receive(message)


async def _drain(queue: asyncio.Queue[AgentMessage]) -> AsyncIterator[AgentMessage]:
    while True:
        yield await queue.get()
