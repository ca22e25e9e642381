"""The agent of one node: it does what the supervisor says, and tells it what the workers do.

It decides only two things by itself, both of which must work with no supervisor: to stop on a signal, and to
give up when its workers have ended and no order comes.
"""

from __future__ import annotations

import asyncio
import functools
import itertools
import signal
import socket
import uuid
from collections.abc import Callable, Coroutine
from pathlib import Path

from nccl_supervisor.agent.attempt import KILL_S, Attempt
from nccl_supervisor.agent.clock import TICK_S, Clock
from nccl_supervisor.agent.console import Console
from nccl_supervisor.agent.environment import worker_environment
from nccl_supervisor.agent.launch import Launch, LaunchError
from nccl_supervisor.agent.listener import Connection, WorkerListener
from nccl_supervisor.agent.logs import Logs
from nccl_supervisor.agent.oom import OomWitness
from nccl_supervisor.agent.process import ProcessTree
from nccl_supervisor.agent.rank import Rank
from nccl_supervisor.agent.store import StoreHost
from nccl_supervisor.agent.uplink import Uplink
from nccl_supervisor.ncclext.messages import Hello as WorkerHello
from nccl_supervisor.proto.text import plain, ranks_text
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report

_REPORT_EVERY_S = 1.0
_MAX_BATCH_BYTES = 1 << 20
_ORDERS_S = 30.0  # How long ended workers wait for the supervisor's word.
_FAREWELL_S = 3.0
_ATTACH_S = 10.0


class Agent:
    def __init__(
        self,
        launch: Launch,
        job: pb.JobSpec,
        *,
        supervisor: str,
        folder: Path,
        logs: Logs,
        console: Console,
        on_report: Callable[[Report], None] | None,
    ) -> None:
        self._launch = launch
        self._job = job
        self._logs = logs
        self._console = console
        self._on_report = on_report
        self._hello = pb.Hello(
            job=job,
            agent_id=uuid.uuid4().hex,
            node=socket.gethostname(),
            workers=launch.workers,
            wants_report=on_report is not None,
        )
        self._clock = Clock()
        self._oom = OomWitness()
        self._store = StoreHost(launch, self._store_died)
        self._listener = WorkerListener(folder / "workers.sock", self._serve_worker)
        self._uplink = Uplink(supervisor, self._greet, self._obey)
        self._attempt: Attempt | None = None
        self._first_rank = 0
        self._orders: set[str] = set()  # Those of this attempt that have been taken up: any may come twice.
        self._stage: asyncio.Task[None] | None = None
        self._looking: asyncio.Task[None] | None = None
        self._look_id = 0
        self._serials = itertools.count(1)
        self._news: set[Rank] = set()
        self._standing: pb.AgentMessage | None = pb.AgentMessage(ready=pb.Ready(store=self._store.address))
        self._leaving: pb.Leaving | None = None
        self._exit_status: int | None = None
        self._all_watched_at = 0.0
        self._said: set[str] = set()

    async def run(self) -> int:
        """Returns the launcher's exit status."""
        uplink = asyncio.create_task(self._uplink.run())
        try:
            status = await self._watch()
        finally:
            for task in (self._stage, self._looking):
                if task:
                    task.cancel()
            if self._attempt:
                await self._attempt.kill()
            await self._store.close()
            self._listener.close()
            uplink.cancel()
            await asyncio.wait([uplink], timeout=_FAREWELL_S)
        return 128 + self._leaving.signal if self._leaving and self._leaving.signal else status

    def stop(self, number: int) -> None:
        """A signal that ends the job. A second Ctrl-C cuts short the time to save."""
        if self._leaving is None:
            self._leave(pb.Leaving(signal=number))
            if not self._orders & {"fence", "teardown", "stop"}:  # A teardown under way ends the workers anyway.
                self._begin("stop", functools.partial(self._stop, number))
        elif number == signal.SIGINT and self._attempt:
            for rank in self._attempt.ranks.values():
                rank.tree.kill()

    def pass_on(self, number: int) -> None:
        """A signal that is meant for the script, such as a scheduler's warning."""
        ranks = self._attempt.ranks.values() if self._attempt else ()
        if deaf := [rank.number for rank in ranks if not rank.pass_on(number) and rank.exit is None]:
            self._say_once(f"{signal.Signals(number).name} was not passed to {ranks_text(deaf)}: no handler is set")

    async def _watch(self) -> int:
        orders_due = reported_at = self._clock.now()
        while not await self._clock.until(lambda: self._exit_status is not None, TICK_S):
            now, ranks = self._clock.now(), list(self._attempt.ranks.values()) if self._attempt else []
            if now - reported_at >= _REPORT_EVERY_S - TICK_S / 2:
                reported_at = now
                self._oom.tick()
                self._report(ranks)
                self._mention_unwatched(ranks, now)
            statuses = [rank.exit.status for rank in ranks if rank.exit]
            over = any(statuses) or len(statuses) == len(ranks)
            if (self._stage and not self._stage.done()) or not (over or self._leaving):
                orders_due = now
            patience_s = _FAREWELL_S if self._leaving else _ORDERS_S + self._job.max_backoff_s
            if now - orders_due > patience_s:
                self._console.say("the supervisor does not answer, so this node ends with its workers' status")
                return int(any(statuses) or not statuses or self._leaving is not None)
        return self._exit_status or 0

    # From the supervisor

    def _obey(self, message: pb.SupervisorMessage) -> None:
        kind, attempt = message.WhichOneof("body"), self._attempt
        if kind == "notice":
            self._show(message.notice)
        elif kind == "report" and self._on_report:
            self._on_report(message.report)
        elif kind == "end":
            self._exit_status = message.end.exit_status
            self._clock.notify()
        elif kind == "start":
            if self._leaving is None and (attempt is None or message.attempt > attempt.number):
                self._attempt = Attempt(message.attempt, message.start.store.port, self._clock)
                self._orders.clear()
                self._begin("start", functools.partial(self._start, message.start))
        elif attempt is None or message.attempt != attempt.number or "stop" in self._orders:
            return
        elif kind == "look":
            if self._looking:
                self._looking.cancel()
            self._looking = asyncio.create_task(self._look(attempt, message.look))
        elif kind == "fence" and "teardown" not in self._orders:
            self._begin(kind, self._fence)
        elif kind == "teardown":
            self._begin(kind, functools.partial(self._tear_down, message.teardown))
        elif kind == "stop" and not self._orders & {"fence", "teardown"}:
            self._begin(kind, functools.partial(self._stop, message.stop.signal))

    def _begin(self, order: str, stage: Callable[[Attempt], Coroutine[None, None, None]]) -> None:
        if order not in self._orders and self._attempt:
            self._orders.add(order)
            self._standing = None
            if self._stage:
                self._stage.cancel()
            self._stage = asyncio.create_task(self._run_stage(stage, self._attempt))

    async def _run_stage(self, stage: Callable[[Attempt], Coroutine[None, None, None]], attempt: Attempt) -> None:
        try:
            await stage(attempt)
        except (OSError, LaunchError) as error:
            self._orders.add("stop")
            self._leave(pb.Leaving(reason=str(error)))
            await attempt.kill()
            self._stand(pb.AgentMessage(ready=pb.Ready()))

    async def _start(self, start: pb.Start, attempt: Attempt) -> None:
        self._listener.listen()
        self._first_rank, self._look_id = start.first_rank, 0
        if start.node_rank == 0:
            self._store.serve()
        for local_rank in range(self._launch.workers):
            number = start.first_rank + local_rank
            spawn = functools.partial(self._spawn, start, attempt.number, local_rank)
            warn = functools.partial(self._warn, number)
            attempt.ranks[number] = Rank(number, spawn, self._clock, self._oom, self._note_news, warn)

    def _spawn(self, start: pb.Start, attempt: int, local_rank: int, on_change: Callable[[], None]) -> ProcessTree:
        with self._logs.open(attempt, local_rank, start.first_rank + local_rank) as output:
            environment = worker_environment(
                self._launch,
                start,
                local_rank=local_rank,
                attempt=attempt,
                max_restarts=self._job.max_restarts,
                socket=self._listener.path,
                error_file=output.error_file,
            )
            return ProcessTree(self._launch.command, environment, on_change, stdout=output.stdout, stderr=output.stderr)

    async def _look(self, attempt: Attempt, request: pb.LookRequest) -> None:
        await attempt.look(request)
        if attempt is self._attempt:
            self._look_id = request.id
            self._report(list(attempt.ranks.values()))

    async def _fence(self, attempt: Attempt) -> None:
        await attempt.fence(self._job.shutdown_timeout_s)
        self._stand(pb.AgentMessage(fenced=pb.Fenced()))

    async def _stop(self, number: int, attempt: Attempt) -> None:
        if late := await attempt.stop(number, self._job.shutdown_timeout_s):
            limit = f"--shutdown-timeout ({self._job.shutdown_timeout_s:g} s)"
            self._console.say(f"killing {ranks_text(late)}, still running after {limit}")
        await self._tear_down(pb.Teardown(), attempt)

    async def _tear_down(self, order: pb.Teardown, attempt: Attempt) -> None:
        aborted = await attempt.abort() if order.abort else 0
        if survivors := await attempt.kill():
            self._leave(pb.Leaving(reason=f"{ranks_text(survivors)} outlived SIGKILL by {KILL_S:g} s"))
            attempt.ranks.clear()
        self._report(list(attempt.ranks.values()))
        if order.restart and self._leaving is None:
            await self._store.renew()
        self._stand(pb.AgentMessage(ready=pb.Ready(store=self._store.address, aborted=aborted)))

    def _show(self, notice: pb.Notice) -> None:
        local_rank = notice.traceback_rank - self._first_rank
        printed_here = 0 <= local_rank < self._launch.workers and self._logs.shows_stderr(local_rank)
        if notice.traceback and not printed_here:
            lines = notice.traceback.splitlines()
            self._console.write("".join(f"[rank{notice.traceback_rank}]: {plain(line)}\n" for line in lines).encode())
        self._console.say(notice.text)

    # To the supervisor

    def _send(self, message: pb.AgentMessage) -> None:
        if self._attempt:
            message.attempt = self._attempt.number
        self._uplink.send(message)

    def _greet(self) -> None:
        self._send(pb.AgentMessage(hello=self._hello))
        if self._leaving:
            self._send(pb.AgentMessage(leaving=self._leaving))
        if self._attempt:
            self._report(list(self._attempt.ranks.values()), whole=True)
        if self._standing:
            self._send(self._standing)

    def _stand(self, message: pb.AgentMessage) -> None:
        self._standing = message
        self._send(message)

    def _leave(self, leaving: pb.Leaving) -> None:
        self._leaving = self._leaving or leaving
        self._send(pb.AgentMessage(leaving=self._leaving))

    def _note_news(self, rank: Rank) -> None:
        self._clock.notify()
        if not self._news:
            asyncio.get_running_loop().call_soon(self._report_news)
        self._news.add(rank)

    def _report_news(self) -> None:
        current = self._attempt.ranks if self._attempt else {}
        news, self._news = self._news, set()
        self._report([rank for rank in news if current.get(rank.number) is rank])

    def _report(self, ranks: list[Rank], *, whole: bool = False) -> None:
        batch, size = [], 0
        for index, rank in enumerate(ranks, 1):
            batch.append(rank.observation(whole=whole))
            size += batch[-1].ByteSize()
            if size >= _MAX_BATCH_BYTES or index == len(ranks):
                look_id = self._look_id if index == len(ranks) else 0
                observations = pb.Observations(ranks=batch, look_id=look_id, serial=next(self._serials))
                self._send(pb.AgentMessage(observations=observations))
                batch, size = [], 0

    # From the workers

    async def _serve_worker(self, hello: WorkerHello, connection: Connection) -> None:
        attempt = self._attempt
        if attempt and hello["attempt"] == attempt.number and (rank := attempt.ranks.get(hello["rank"])):
            await rank.attachment(int(hello["pid"])).serve(connection, for_dumps=hello["for_dumps"])

    def _mention_unwatched(self, ranks: list[Rank], now: float) -> None:
        if unwatched := [rank.number for rank in ranks if rank.unwatched and rank.exit is None]:
            if now - self._all_watched_at >= _ATTACH_S:
                self._say_once(f"not watching {ranks_text(unwatched)}: only the exit status counts", key="unwatched")
        else:
            self._all_watched_at = now

    def _warn(self, rank: int, text: str) -> None:
        self._say_once(f"rank {rank}: {plain(text)}", key=text)

    def _store_died(self, cause: str) -> None:
        if self._leaving is None:
            self._console.say(
                f"the process that hosts the store has ended ({plain(cause)}); a restart brings a new one"
            )

    def _say_once(self, text: str, key: str = "") -> None:
        if (key or text) not in self._said:
            self._said.add(key or text)
            self._console.say(text)
