"""The gRPC service. It knows streams and status codes; everything about a job is its host's."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from typing import Any

import grpc

from nccl_supervisor.proto.transport import SERVER_OPTIONS
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2_grpc import SupervisorServicer, add_SupervisorServicer_to_server
from nccl_supervisor.supervisor.core.events import Heard
from nccl_supervisor.supervisor.core.job import RefusedError
from nccl_supervisor.supervisor.server.host import JobHost, Outbox


class Service(SupervisorServicer):
    def __init__(self, save: Callable[[Report], None], warn: Callable[[str], None]) -> None:
        self._save = save
        self._warn = warn
        self._hosts: dict[str, JobHost] = {}

    async def Attach(self, request_iterator: Any, context: Any) -> AsyncIterator[pb.SupervisorMessage]:
        outbox = Outbox()
        listening = asyncio.create_task(self._listen(request_iterator, outbox))
        listening.add_done_callback(lambda _: outbox.close())
        try:
            while message := await outbox.get():
                yield message
            if listening.done() and (refusal := listening.result()):
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, refusal)
        finally:
            listening.cancel()

    async def GetStatus(self, request: pb.GetStatusRequest, context: Any) -> pb.GetStatusResponse:
        return pb.GetStatusResponse(jobs=await asyncio.gather(*(host.report() for host in self._named(request.job))))

    async def Inspect(self, request: pb.InspectRequest, context: Any) -> pb.InspectResponse:
        return pb.InspectResponse(jobs=await asyncio.gather(*(host.inspect() for host in self._named(request.job))))

    def close(self) -> None:
        for host in self._hosts.values():
            host.close()

    def _named(self, job: str) -> list[JobHost]:
        return [host for host in self._hosts.values() if job in ("", host.spec.name, host.spec.id)]

    async def _listen(self, messages: AsyncIterator[pb.AgentMessage], outbox: Outbox) -> str:
        """Returns why the stream was refused, or nothing if it simply ended."""
        host, agent = None, ""
        try:
            async for message in messages:
                if host is None:
                    host, agent = self._host_for(message), message.hello.agent_id
                    if previous := host.outboxes.get(agent):
                        previous.close()
                    host.outboxes[agent] = outbox
                host.handle(Heard(agent, message))
        except RefusedError as refusal:
            return str(refusal)
        finally:
            if host and host.outboxes.get(agent) is outbox:
                del host.outboxes[agent]
        return ""

    def _host_for(self, first: pb.AgentMessage) -> JobHost:
        hello = first.hello
        if not (hello.agent_id and hello.job.id and hello.job.nodes and hello.workers):
            raise RefusedError("a stream must open with a Hello that names its agent, its job and their sizes")
        if hello.job.id not in self._hosts:
            self._hosts[hello.job.id] = JobHost(hello.job, self._save, self._warn)
        return self._hosts[hello.job.id]


@contextlib.asynccontextmanager
async def serving(address: str, save: Callable[[Report], None], warn: Callable[[str], None]) -> AsyncIterator[None]:
    service, server = Service(save, warn), grpc.aio.server(options=SERVER_OPTIONS)
    add_SupervisorServicer_to_server(service, server)
    server.add_insecure_port(address)
    await server.start()
    try:
        yield
    finally:
        await server.stop(grace=0.2)
        service.close()
