"""Runs one job's core: feeds it events and the time, and carries out its actions."""

from __future__ import annotations

import asyncio
import itertools
import time
import traceback
from collections.abc import Callable

from nccl_supervisor.proto import timeouts
from nccl_supervisor.proto.tracing import trace
from nccl_supervisor.proto.v1.node_record_pb2 import LogPiece, ReadLogRequest
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import Hello, Inspection, StateCopy, SupervisorMessage
from nccl_supervisor.supervisor.core.events import Event, LookWanted, Lost, RefusedError, Save, Tick
from nccl_supervisor.supervisor.core.job import phases
from nccl_supervisor.supervisor.core.job.job import Job
from nccl_supervisor.supervisor.server import inspection

_MAX_QUEUED = 256
_MAX_LOG_READS = 32
_RETRY_S = 0.5


class Outbox:
    """What one stream has yet to write. An agent that stops reading loses its stream, and catches up on a new one."""

    def __init__(self) -> None:
        self._queue: asyncio.Queue[SupervisorMessage | None] = asyncio.Queue()
        self._closed = False

    def put(self, message: SupervisorMessage) -> None:
        if self._queue.qsize() >= _MAX_QUEUED:
            self.close()
        if not self._closed:
            self._queue.put_nowait(message)

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self._queue.put_nowait(None)

    async def get(self) -> SupervisorMessage | None:
        return await self._queue.get()


class JobHost:
    """One job's core, its timer, and the outbox of each agent that has a stream."""

    def __init__(self, hello: Hello, save: Callable[[Save], None], warn: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._job = Job(hello.job, hello.workers, self._loop.time(), time.time())
        self._save = save
        self._warn = warn
        self._timer: asyncio.TimerHandle | None = None
        self._looked = asyncio.Event()
        self._taken_over = asyncio.Event()
        self._has_warned = False
        self._log_reads: dict[tuple[str, int], asyncio.Future[LogPiece]] = {}  # By agent and id.
        self._log_read_ids = itertools.count(1)
        self.spec = hello.job
        self.outboxes: dict[str, Outbox] = {}
        self.deserted_at = self._loop.time()  # When its last stream ended.

    @property
    def ended(self) -> bool:
        return self._job.phase == phases.ENDED

    @property
    def started(self) -> bool:
        return self._job.attempt is not None

    @property
    def has_only_spares(self) -> bool:
        return self._job.has_only_spares

    @property
    def takes_new_nodes(self) -> bool:
        """A job that all its nodes have left, or whose launchers were told to stop, gives way to a new launch."""
        return bool(self.outboxes) and not self._job.stop_wanted

    def fits(self, hello: Hello) -> bool:
        try:
            self._job.check_fit(hello)
        except RefusedError:
            return False
        return True

    def remember(self, report: Report, state: StateCopy | None) -> None:
        if state:
            state.age_s += max(time.time() - report.updated_at, 0.0)
        self._job.remember(report, state, self._loop.time())

    async def wait_for_takeover(self) -> None:
        while self._job.phase == phases.RECOVERING:
            self._taken_over.clear()
            await self._taken_over.wait()

    def attach(self, agent: str, outbox: Outbox) -> None:
        if previous := self.outboxes.get(agent):
            previous.close()
        self.outboxes[agent] = outbox

    def detach(self, agent: str, outbox: Outbox) -> None:
        if self.outboxes.get(agent) is outbox:
            del self.outboxes[agent]
            self.deserted_at = self._loop.time()
            self.handle(Lost(agent))

    def handle(self, event: Event) -> None:
        now = self._loop.time()
        wake_at = now + _RETRY_S
        try:
            before, actions = self._job.phase, self._job.handle(event, now)
            if actions or not isinstance(event, Tick):
                trace(f"job {self.spec.name} ({phases.move_text(before, self._job.phase)})", event, actions)
            for action in actions:
                if isinstance(action, Save):
                    self._save(action)
                elif outbox := self.outboxes.get(action.agent):
                    outbox.put(action.message)
            wake_at = self._job.wake_at(now)
        except RefusedError:
            raise
        except Exception:  # A bug of ours must not take training down.
            if not self._has_warned:
                self._has_warned = True
                self._warn(f"a bug in the supervisor; training goes on. Please report this:\n{traceback.format_exc()}")
        if not self._job.look_pending:
            self._looked.set()
        if self._job.phase != phases.RECOVERING:
            self._taken_over.set()
        if not self.ended and (self._timer is None or wake_at < self._timer.when()):
            self.close()
            self._timer = self._loop.call_at(wake_at, self._tick)

    def report(self) -> Report:
        return self._job.report(self._loop.time())

    async def inspect(self) -> Inspection:
        await self.look(deep=True)
        watch = self._job.watch
        ranks = inspection.chosen(watch.snapshot(self._loop.time())) if watch else []
        return Inspection(job=self.spec.name, id=self.spec.id, attempt=self._job.attempt or 0, ranks=ranks)

    async def read_log(self, request: ReadLogRequest) -> LogPiece | None:
        """None if the node cannot be asked, or does not answer."""
        agent = self._job.agent_of(request.attempt, request.rank)
        # So many at once would fill the agent's outbox, and cost it its stream.
        if agent not in self.outboxes or len(self._log_reads) >= _MAX_LOG_READS:
            return None
        request.id, request.job = next(self._log_read_ids), ""
        answer = self._log_reads[agent, request.id] = self._loop.create_future()
        self.outboxes[agent].put(SupervisorMessage(read_log=request))
        try:
            await asyncio.wait([answer], timeout=timeouts.LOG_READ_S)
        finally:
            del self._log_reads[agent, request.id]
        return answer.result() if answer.done() else None

    def take_log_piece(self, agent: str, piece: LogPiece) -> None:
        if (answer := self._log_reads.get((agent, piece.id))) and not answer.done():
            answer.set_result(piece)

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self) -> None:
        self._timer = None
        self.handle(Tick())

    async def look(self, *, deep: bool) -> None:
        self._looked.clear()
        self.handle(LookWanted(deep))
        waiting = asyncio.create_task(self._looked.wait())
        await asyncio.wait([waiting], timeout=timeouts.STATUS_LOOK_S)
        waiting.cancel()
