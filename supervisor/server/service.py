"""The gRPC service. It knows callers, streams and status codes; everything about a job is its host's."""

from __future__ import annotations

import asyncio
import hmac
import math
from collections.abc import AsyncIterator
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from nccl_supervisor.proto.transport import MAX_MESSAGE_BYTES, MAX_RESTARTS
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.node_record_pb2 import LogPiece, ReadLogRequest
from nccl_supervisor.proto.v1.supervisor_pb2_grpc import SupervisorServicer
from nccl_supervisor.supervisor.core.events import Heard, Ordered, RefusedError
from nccl_supervisor.supervisor.server.host import Outbox
from nccl_supervisor.supervisor.server.jobs import Jobs

_Refusal = tuple[grpc.StatusCode, str]


class Service(SupervisorServicer):
    """The jobs, and the credential that a caller over TCP must show."""

    def __init__(self, jobs: Jobs, token: str) -> None:
        self._jobs = jobs
        self._credential = f"Bearer {token}".encode() if token else None

    async def Attach(self, request_iterator: Any, context: Any) -> AsyncIterator[pb.SupervisorMessage]:
        await self._authenticate(context)
        outbox = Outbox()
        listening = asyncio.create_task(self._listen(request_iterator, outbox))
        listening.add_done_callback(lambda _: outbox.close())
        try:
            while message := await outbox.get():
                yield message
            if listening.done() and (refusal := listening.result()):
                await context.abort(*refusal)
        finally:
            listening.cancel()

    async def GetStatus(self, request: pb.GetStatusRequest, context: Any) -> pb.GetStatusResponse:
        await self._authenticate(context)
        hosts = self._jobs.named(request.job)
        if not request.without_look:
            await asyncio.gather(*(host.look(deep=False) for host in hosts))
        reports = [host.report() for host in hosts]
        if request.or_past and not reports:
            past = await self._jobs.past(request.job)
            return pb.GetStatusResponse(
                jobs=[past] if past else [], past=bool(past), history_troubles=self._jobs.history_troubles
            )
        response = pb.GetStatusResponse(jobs=reports)
        if response.ByteSize() > MAX_MESSAGE_BYTES:  # Each job's evidence can still be had by its name.
            for incident in (incident for report in response.jobs for incident in report.incidents):
                incident.ClearField("evidence")
        return response

    async def Inspect(self, request: pb.InspectRequest, context: Any) -> pb.InspectResponse:
        await self._authenticate(context)
        return pb.InspectResponse(
            jobs=await asyncio.gather(*(host.inspect() for host in self._jobs.named(request.job)))
        )

    async def Control(self, request: pb.ControlRequest, context: Any) -> pb.ControlResponse:
        await self._authenticate(context)
        known = request.command in (request.RESTART, request.STOP, request.HOLD, request.DRAIN, request.BUDGET)
        if not (request.job and known and 0 <= request.hold_s < math.inf):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "give a job, a command, and a finite time to hold")
        if request.max_restarts > MAX_RESTARTS:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, f"give at most {MAX_RESTARTS} restarts")
        hosts = self._jobs.named(request.job)
        if not hosts:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such job is running")
        await hosts[-1].wait_for_takeover()
        try:
            hosts[-1].handle(Ordered(request))
        except RefusedError as refusal:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))
        await self._jobs.flush()  # An order that we have confirmed must outlive this process.
        return pb.ControlResponse()

    async def ListJobs(self, request: pb.ListJobsRequest, context: Any) -> pb.ListJobsResponse:
        await self._authenticate(context)
        jobs = await self._jobs.listing(request.described)
        return pb.ListJobsResponse(jobs=jobs, history_troubles=self._jobs.history_troubles)

    async def ReadLog(self, request: ReadLogRequest, context: Any) -> LogPiece:
        await self._authenticate(context)
        hosts = self._jobs.named(request.job) if request.job else []
        if not hosts:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such job is running")
        if (piece := await hosts[-1].read_log(request)) is None:
            await context.abort(grpc.StatusCode.NOT_FOUND, "the node that had this rank does not answer")
        return piece or LogPiece()

    async def _authenticate(self, context: Any) -> None:
        if context.peer().startswith("unix:"):  # The socket's folder lets in its owner alone.
            return
        given = next((value for key, value in context.invocation_metadata() if key == "authorization"), "")
        if self._credential is None or not hmac.compare_digest(given.encode(errors="replace"), self._credential):
            has_token = bool(given.removeprefix("Bearer").strip())
            why = "the token is wrong" if has_token else "no token was given"
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, why)

    async def _listen(self, messages: AsyncIterator[pb.AgentMessage], outbox: Outbox) -> _Refusal | None:
        """Returns why the stream was refused, or nothing if it simply ended."""
        host, agent = None, ""
        try:
            async for message in messages:
                if message.HasField("hello") != (host is None):
                    raise RefusedError("a stream must open with a Hello, and hold no other")
                if host is None:
                    host, agent = await self._jobs.host_for(message.hello), message.hello.agent_id
                    host.attach(agent, outbox)
                if message.HasField("log_piece"):
                    host.take_log_piece(agent, message.log_piece)
                else:
                    host.handle(Heard(agent, message))
        except RefusedError as refusal:
            return grpc.StatusCode.FAILED_PRECONDITION, str(refusal)
        except DecodeError:
            return grpc.StatusCode.INVALID_ARGUMENT, "a message is not a valid AgentMessage"
        finally:
            if host:
                host.detach(agent, outbox)
        return None
