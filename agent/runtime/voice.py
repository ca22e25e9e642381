"""What the agent tells the supervisor, and keeps in order to tell it again, or to tell a new one."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections.abc import Callable, Iterable

from nccl_supervisor.agent.runtime.attempt import Attempt
from nccl_supervisor.agent.runtime.uplink import Uplink
from nccl_supervisor.agent.workers.rank import Rank
from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.observation_pb2 import RasAnswer
from nccl_supervisor.proto.v1.report_pb2 import Report

_MAX_BATCH_BYTES = 1 << 20


class Voice:
    def __init__(self, endpoint: Endpoint, hello: pb.Hello, receive: Callable[[pb.SupervisorMessage], None]) -> None:
        self.hello = hello
        self.uplink = Uplink(endpoint, self._greet, receive)
        self.attempt: Attempt | None = None
        self.leaving: pb.Leaving | None = None
        self.look_id = 0  # Of the last look that is complete.
        self.slowed_by_standbys = False
        self._standing: pb.AgentMessage | None = None  # Fenced or Ready, until the next order.
        self._past: Report | None = None
        self._serials = itertools.count(time.monotonic_ns() // 1000)  # Above those of a sidecar that came before.
        self._news: set[Rank] = set()

    def begin(self, attempt: Attempt) -> None:
        self.attempt, self.look_id = attempt, 0
        self.hello.start.CopyFrom(attempt.start)
        self.hello.ClearField("plan")

    def keep(self, report: Report) -> None:
        """Only the past is of use to a new supervisor, and their evidence from one node is enough."""
        # A new message each time: protobuf frees nothing that has been copied into one until all of it goes.
        kept = Report(id=report.id, started_at=report.started_at, attempts=report.attempts, incidents=report.incidents)
        self._past = kept
        for incident in kept.incidents if self.hello.start.node_rank else ():
            incident.ClearField("evidence")

    def greeting(self) -> pb.Hello:
        greeting = pb.Hello(report=self._past)
        greeting.MergeFrom(self.hello)
        return greeting

    def stand(self, message: pb.AgentMessage | None) -> None:
        self._standing = message
        if message:
            self._send(message)

    def leave(self, leaving: pb.Leaving) -> None:
        self.leaving = self.leaving or leaving
        self._send(pb.AgentMessage(leaving=self.leaving))

    def tell_ras(self, answer: RasAnswer) -> None:
        answer.node = self.hello.node
        self._send(pb.AgentMessage(ras=answer))

    def note_news(self, rank: Rank) -> None:
        if not self._news:
            asyncio.get_running_loop().call_soon(self._report_news)
        self._news.add(rank)

    def report(self, only: Iterable[Rank] | None = None, *, whole: bool = False) -> None:
        ranks = list((self.attempt.ranks.values() if self.attempt else ()) if only is None else only)
        batch, size = [], 0
        for index, rank in enumerate(ranks, 1):
            batch.append(rank.observation(whole=whole))
            size += batch[-1].ByteSize()
            if size >= _MAX_BATCH_BYTES or index == len(ranks):
                look_id = self.look_id if index == len(ranks) else 0
                observations = pb.Observations(ranks=batch, look_id=look_id, serial=next(self._serials))
                observations.slowed_by_standbys = self.slowed_by_standbys
                self._send(pb.AgentMessage(observations=observations))
                batch, size = [], 0

    def _report_news(self) -> None:
        current = self.attempt.ranks if self.attempt else {}
        news, self._news = self._news, set()
        self.report(rank for rank in news if current.get(rank.number) is rank)

    def _greet(self) -> None:
        self._send(pb.AgentMessage(hello=self.greeting()))
        if self.leaving:
            self._send(pb.AgentMessage(leaving=self.leaving))
        if self._standing and self._standing.ready.gave_up:  # Before the deaths that it explains.
            self._send(self._standing)
        self.report(whole=True)
        if self._standing:
            self._send(self._standing)

    def _send(self, message: pb.AgentMessage) -> None:
        if self.attempt:
            message.attempt = self.attempt.number
        self.uplink.send(message)
