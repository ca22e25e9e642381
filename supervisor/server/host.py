"""Runs one job's core: feeds it events and the time, and carries out its actions."""

from __future__ import annotations

import asyncio
import time
import traceback
from collections.abc import Callable

from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import Inspection, JobSpec, SupervisorMessage
from nccl_supervisor.supervisor.core import reporting
from nccl_supervisor.supervisor.core.events import Event, LookWanted, Save, Tick
from nccl_supervisor.supervisor.core.job import ENDED, Job, RefusedError

_MAX_QUEUED = 256
_LOOK_S = 2.5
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
    def __init__(self, spec: JobSpec, save: Callable[[Report], None], warn: Callable[[str], None]) -> None:
        self._loop = asyncio.get_running_loop()
        self._job = Job(spec, self._loop.time(), time.time())
        self._save = save
        self._warn = warn
        self._timer: asyncio.TimerHandle | None = None
        self._looked = asyncio.Event()
        self._has_warned = False
        self.spec = spec
        self.outboxes: dict[str, Outbox] = {}

    def handle(self, event: Event) -> None:
        now = self._loop.time()
        wake_at = now + _RETRY_S
        try:
            for action in self._job.handle(event, now):
                if isinstance(action, Save):
                    self._save(action.report)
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
        if self._job.state not in ENDED and (self._timer is None or wake_at < self._timer.when()):
            self.close()
            self._timer = self._loop.call_at(wake_at, self._tick)

    async def report(self) -> Report:
        await self._look(deep=False)
        return self._job.report(self._loop.time())

    async def inspect(self) -> Inspection:
        await self._look(deep=True)
        watch = self._job.watch
        views = watch.snapshot(self._loop.time()).ranks.values() if watch else ()
        return Inspection(job=self.spec.name, attempt=self._job.attempt or 0, ranks=map(reporting.observation, views))

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()

    def _tick(self) -> None:
        self._timer = None
        self.handle(Tick())

    async def _look(self, *, deep: bool) -> None:
        self._looked.clear()
        self.handle(LookWanted(deep))
        waiting = asyncio.create_task(self._looked.wait())
        await asyncio.wait([waiting], timeout=_LOOK_S)
        waiting.cancel()
