"""The agent's stream to the supervisor. It reconnects for as long as the agent lives."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from nccl_supervisor.proto.text import HOW_TO_SHARE_TOKEN
from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.proto.v1.supervisor_pb2 import AgentMessage, SupervisorMessage
from nccl_supervisor.proto.v1.supervisor_pb2_grpc import SupervisorStub

_MAX_QUEUED = 256
_RETRY_S = 0.1
_RETRY_REFUSED_S = 1.0
_REFUSALS = (grpc.StatusCode.UNAUTHENTICATED, grpc.StatusCode.FAILED_PRECONDITION, grpc.StatusCode.UNIMPLEMENTED)


class Uplink:
    """Messages sent while the stream is down are dropped: `greet` says where we stand on each new one."""

    def __init__(
        self, endpoint: Endpoint, greet: Callable[[], None], receive: Callable[[SupervisorMessage], None]
    ) -> None:
        self.endpoint = endpoint
        self.connected = False  # The supervisor has answered on this stream.
        self.trouble = ""  # Why the last stream ended.
        self.refused = False  # And that was the supervisor's considered answer.
        self._greet = greet
        self._receive = receive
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
        async with self.endpoint.channel(grpc.aio) as channel:
            stub: Any = SupervisorStub(channel)  # The generated types describe the blocking flavour.
            while True:
                queue: asyncio.Queue[AgentMessage | None] = asyncio.Queue()
                call = stub.Attach(_drain(queue), metadata=self.endpoint.metadata)
                self._streaming = asyncio.create_task(self._stream(call, queue))
                try:
                    # A stopping server shows as any of several errors or as a clean end: all mean the same.
                    await asyncio.wait([self._streaming])
                finally:
                    self._queue, self.connected = None, False
                    self._streaming.cancel()
                    call.cancel()
                    queue.put_nowait(None)  # gRPC would leave the task that reads it waiting for ever.
                await asyncio.sleep(_RETRY_REFUSED_S if self.refused else _RETRY_S)

    async def _stream(self, call: Any, queue: asyncio.Queue[AgentMessage | None]) -> None:
        try:
            await call.wait_for_connection()
            self._queue = queue
            self._greet()
            async for message in call:
                self.connected, self.refused, self.trouble = True, False, ""
                self._receive(message)
        except grpc.aio.AioRpcError as error:
            self.refused, self.trouble = error.code() in _REFUSALS, error.details() or error.code().name
            if error.code() == grpc.StatusCode.UNAUTHENTICATED:
                self.trouble = f"it has another token. {HOW_TO_SHARE_TOKEN}"


async def _drain(queue: asyncio.Queue[AgentMessage | None]) -> AsyncIterator[AgentMessage]:
    while message := await queue.get():
        yield message
