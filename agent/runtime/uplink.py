"""The agent's stream to the supervisor. It reconnects for as long as the agent lives."""

from __future__ import annotations

import asyncio
import dataclasses
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from nccl_supervisor.agent.core.events import Connected, Link, Received
from nccl_supervisor.proto.text import HOW_TO_SHARE_TOKEN
from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.proto.v1.supervisor_pb2 import AgentMessage
from nccl_supervisor.proto.v1.supervisor_pb2_grpc import SupervisorStub

_MAX_QUEUED = 256
_RETRY_S = 0.1
_RETRY_REFUSED_S = 1.0
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNIMPLEMENTED)


class Uplink:
    """Messages sent while the stream is down are dropped: the node says where it stands on each new one."""

    def __init__(self, endpoint: Endpoint, handle: Callable[[Connected | Received], None]) -> None:
        self.link = Link(endpoint.target)
        self._endpoint = endpoint
        self._handle = handle
        self._queue: asyncio.Queue[AgentMessage | None] | None = None
        self._streaming: asyncio.Task[None] | None = None

    def send(self, message: AgentMessage) -> None:
        if self._queue is None or self._streaming is None:
            return
        if self._queue.qsize() < _MAX_QUEUED:
            self._queue.put_nowait(message)
        else:
            self._streaming.cancel()  # The supervisor has stopped reading. A new stream loses nothing.

    async def run(self) -> None:
        async with self._endpoint.channel(grpc.aio) as channel:
            stub: Any = SupervisorStub(channel)  # The generated types describe the blocking flavour.
            while True:
                queue: asyncio.Queue[AgentMessage | None] = asyncio.Queue()
                call = stub.Attach(_drain(queue), metadata=self._endpoint.metadata)
                self._streaming = asyncio.create_task(self._stream(call, queue))
                try:
                    # A stopping server shows as any of several errors or as a clean end: all mean the same.
                    await asyncio.wait([self._streaming])
                finally:
                    self._queue, self.link = None, dataclasses.replace(self.link, connected=False)
                    self._streaming.cancel()
                    call.cancel()
                    queue.put_nowait(None)  # gRPC would leave the task that reads it waiting for ever.
                await asyncio.sleep(_RETRY_REFUSED_S if self.link.refused else _RETRY_S)

    async def _stream(self, call: Any, queue: asyncio.Queue[AgentMessage | None]) -> None:
        try:
            await call.wait_for_connection()
            self._queue = queue
            self._handle(Connected())
            async for message in call:
                self.link = Link(self._endpoint.target, connected=True)
                self._handle(Received(message))
        except grpc.aio.AioRpcError as error:
            trouble = error.details() or error.code().name
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                trouble = f"it has another token. {HOW_TO_SHARE_TOKEN}"
            self.link = Link(self._endpoint.target, refused=error.code() in _REFUSALS, trouble=trouble)


async def _drain(queue: asyncio.Queue[AgentMessage | None]) -> AsyncIterator[AgentMessage]:
    while message := await queue.get():
        yield message
