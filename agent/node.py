"""The agent of one node: it does what the supervisor says, one stage at a time.

By itself it only stops on a signal, leaves when it is unfit, and does what `solitude` says while nobody answers.
"""

from __future__ import annotations

import asyncio
import functools
import signal
from collections.abc import Callable, Coroutine
from pathlib import Path

from nccl_supervisor.agent.attempt import KILL_S, Attempt
from nccl_supervisor.agent.clock import TICK_S, Clock
from nccl_supervisor.agent.console import Console
from nccl_supervisor.agent.health import GpuHealth, unfitness
from nccl_supervisor.agent.launch import UNFIT_STATUS, Launch, LaunchError
from nccl_supervisor.agent.logs import Logs
from nccl_supervisor.agent.rank import Rank
from nccl_supervisor.agent.solitude import Solitude
from nccl_supervisor.agent.spawner import Spawner
from nccl_supervisor.agent.store import StoreHost
from nccl_supervisor.agent.voice import Voice
from nccl_supervisor.proto.text import plain, ranks_text
from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report

_REPORT_EVERY_S = 1.0
_ATTACH_S = 10.0
_HEALTH_HOLDS_S = 1.0
_CLOSE_S = 3.0

_Stage = Callable[[Attempt], Coroutine[None, None, None]]


class Agent:
    def __init__(
        self,
        launch: Launch,
        hello: pb.Hello,
        *,
        supervisor: Endpoint,
        folder: Path,
        logs: Logs,
        console: Console,
        on_report: Callable[[Report], None],
    ) -> None:
        self._job = hello.job
        self._workers = launch.workers
        self._logs = logs
        self._console = console
        self._on_report = on_report
        self._clock = Clock()
        self._health = GpuHealth(launch.environment)
        self._store = StoreHost(launch, self._store_died)
        self._spawner = Spawner(launch, hello.job.max_restarts, folder, logs, console, self._clock)
        self._voice = Voice(supervisor, hello, self._obey)
        self._solitude = Solitude(hello.job, self._voice)
        self._orders: set[str] = set()  # Those of this attempt that have been taken up: any may come twice.
        self._stage: asyncio.Task[None] | None = None
        self._looking: asyncio.Task[None] | None = None
        self._exit_status: int | None = None
        self._all_watched_at = self._checked_at = 0.0

    async def is_fit(self) -> bool:
        if reason := plain(unfitness(await self._health.check())):
            self._console.say(f"this node is unfit to train: {reason}. `supervisor doctor` shows more.")
            self._voice.leave(pb.Leaving(reason=reason, unfit=True))
        self._checked_at = self._clock.now()
        return not reason

    async def run(self) -> int:
        """Returns the launcher's exit status."""
        self._voice.stand(pb.AgentMessage(ready=pb.Ready(store=self._store.address)))
        uplink = asyncio.create_task(self._voice.uplink.run())
        try:
            status = await self._watch()
        finally:
            for task in filter(None, (self._stage, self._looking)):
                task.cancel()
            if self._voice.attempt:
                await self._voice.attempt.kill()
            await self._store.close()
            self._spawner.close()
            uplink.cancel()
            await asyncio.wait([uplink], timeout=_CLOSE_S)
        leaving = self._voice.leaving or pb.Leaving()
        return 128 + leaving.signal if leaving.signal else UNFIT_STATUS if leaving.unfit else status

    def stop(self, number: int) -> None:
        """A signal that ends this node's part. A second Ctrl-C cuts short the time to save."""
        if self._voice.leaving is None:
            self._voice.leave(pb.Leaving(signal=number))
            if not self._orders & {"fence", "teardown"}:  # A teardown under way ends the workers anyway.
                self._begin("stop", functools.partial(self._stop, number))
        elif number == signal.SIGINT:
            for rank in self._ranks:
                rank.tree.kill()

    def pass_on(self, number: int) -> None:
        """A signal that is meant for the script, such as a scheduler's warning."""
        if deaf := [rank.number for rank in self._ranks if not rank.pass_on(number) and rank.exit is None]:
            name = signal.Signals(number).name
            self._console.say_once(f"{name} was not passed to {ranks_text(deaf)}: no handler is set")

    @property
    def _ranks(self) -> list[Rank]:
        return list(self._voice.attempt.ranks.values()) if self._voice.attempt else []

    async def _watch(self) -> int:
        reported_at = self._clock.now()
        while not await self._clock.until(lambda: self._exit_status is not None, TICK_S):
            now = self._clock.now()
            decision = self._solitude.review(
                now, busy=self._stage is not None and not self._stage.done(), ordered=self._orders != {"start"}
            )
            if decision.say:
                self._console.say(decision.say)
            if decision.exit_status is not None:
                return decision.exit_status
            if now - reported_at >= _REPORT_EVERY_S - TICK_S / 2:
                reported_at = now
                self._spawner.oom.tick()
                self._voice.report()
                self._mention_unwatched(now)
                if self._solitude.alone_s(now) > _REPORT_EVERY_S and self._voice.attempt and self._orders == {"start"}:
                    self._watch_alone(self._voice.attempt)
        return self._exit_status or 0

    def _watch_alone(self, attempt: Attempt) -> None:
        if reason := self._solitude.overdue(attempt):
            self._console.say(f"{reason} while no supervisor answers, so this node ends its workers")
            self._begin("stop", functools.partial(self._give_up, reason))
        elif any(worker.heartbeat.seems_waiting for rank in self._ranks if (worker := rank.listening)):
            self._begin_look(attempt, pb.LookRequest(id=self._voice.look_id + 1))

    def _obey(self, message: pb.SupervisorMessage) -> None:
        kind, attempt, hello = message.WhichOneof("body"), self._voice.attempt, self._voice.hello
        if kind == "welcome":
            hello.job.id, hello.joined = message.welcome.job_id, True
            self._solitude.host_node = message.welcome.host_node
        elif kind == "notice":
            self._show(message.notice)
        elif kind == "report":
            self._voice.keep(message.report)
            self._on_report(message.report)
        elif kind == "end":
            self._exit_status = message.end.exit_status
            self._clock.notify()
        elif kind == "start":
            if self._voice.leaving is None and (attempt is None or (message.attempt > attempt.number and attempt.over)):
                self._voice.begin(Attempt(message.attempt, message.start, self._clock))
                self._orders.clear()
                self._begin(kind, self._start)
        elif attempt is not None and message.attempt == attempt.number:
            if message.HasField("plan"):
                hello.plan.CopyFrom(message.plan)
            self._obey_in_attempt(kind, message, attempt)

    def _obey_in_attempt(self, kind: str | None, message: pb.SupervisorMessage, attempt: Attempt) -> None:
        if kind == "look":
            self._begin_look(attempt, message.look)
        elif self._orders & {"stop", "teardown"}:
            return
        elif kind == "fence":
            self._begin(kind, self._fence)
        elif kind == "teardown":
            self._begin(kind, functools.partial(self._tear_down, message.teardown))
        elif kind == "stop" and "fence" in self._orders:  # Fenced workers can save nothing.
            self._begin("teardown", functools.partial(self._tear_down, pb.Teardown()))
        elif kind == "stop":
            self._begin(kind, functools.partial(self._stop, message.stop.signal))

    def _begin(self, order: str, stage: _Stage) -> None:
        if order not in self._orders and self._voice.attempt:
            self._orders.add(order)
            self._voice.stand(None)
            if self._stage:
                self._stage.cancel()
            self._stage = asyncio.create_task(self._run_stage(stage, self._voice.attempt))

    def _begin_look(self, attempt: Attempt, request: pb.LookRequest) -> None:
        async def look() -> None:
            await attempt.look(request)
            if attempt is self._voice.attempt:
                self._voice.look_id = request.id
                self._voice.report()

        if self._looking:
            self._looking.cancel()
        self._looking = asyncio.create_task(look())

    # Stages

    async def _run_stage(self, stage: _Stage, attempt: Attempt) -> None:
        try:
            await stage(attempt)
        except (OSError, LaunchError) as error:
            self._orders.add("stop")
            self._voice.leave(pb.Leaving(reason=str(error)))
            await attempt.kill()
            self._voice.stand(pb.AgentMessage(ready=pb.Ready()))

    async def _start(self, attempt: Attempt) -> None:
        # A spare may have waited for days since its last check.
        if self._clock.now() - self._checked_at > _HEALTH_HOLDS_S and not await self.is_fit():
            raise LaunchError("unfit")
        if attempt.start.node_rank == 0:
            self._store.serve()
        await self._spawner.start(attempt, self._note_news)

    async def _fence(self, attempt: Attempt) -> None:
        await attempt.fence(self._job.shutdown_timeout_s)
        self._voice.stand(pb.AgentMessage(fenced=pb.Fenced()))

    async def _stop(self, number: int, attempt: Attempt) -> None:
        if late := await attempt.stop(number, self._job.shutdown_timeout_s):
            limit = f"--shutdown-timeout ({self._job.shutdown_timeout_s:g} s)"
            self._console.say(f"killing {ranks_text(late)}, still running after {limit}")
        await self._tear_down(pb.Teardown(), attempt)

    async def _give_up(self, reason: str, attempt: Attempt) -> None:
        await attempt.fence(self._job.shutdown_timeout_s)
        await self._tear_down(pb.Teardown(abort=True), attempt, gave_up=reason)

    async def _tear_down(self, order: pb.Teardown, attempt: Attempt, gave_up: str = "") -> None:
        aborted = await attempt.abort() if order.abort else 0
        if survivors := await attempt.kill():
            self._voice.leave(
                pb.Leaving(reason=f"{ranks_text(survivors)} outlived SIGKILL by {KILL_S:g} s", unfit=True)
            )
            attempt.ranks.clear()
        if not gave_up:
            self._voice.report()
        ending = self._voice.hello.plan.state
        # After a failure the check tells a scheduler, by our exit status, whether to blame the node.
        if (
            self._voice.leaving is None
            and ending != Report.SUCCEEDED
            and await self.is_fit()
            and ending != Report.FAILED
        ):
            await self._store.renew()
        self._voice.stand(pb.AgentMessage(ready=pb.Ready(store=self._store.address, aborted=aborted, gave_up=gave_up)))

    # The log

    def _note_news(self, rank: Rank) -> None:
        self._clock.notify()
        self._voice.note_news(rank)

    def _show(self, notice: pb.Notice) -> None:
        local_rank = notice.traceback_rank - self._voice.hello.start.first_rank
        printed_here = self._voice.attempt and 0 <= local_rank < self._workers and self._logs.shows_stderr(local_rank)
        if notice.traceback and not printed_here:
            lines = notice.traceback.splitlines()
            self._console.write("".join(f"[rank{notice.traceback_rank}]: {plain(line)}\n" for line in lines).encode())
        self._console.say("\n".join(map(plain, notice.text.split("\n"))))

    def _mention_unwatched(self, now: float) -> None:
        if not (unwatched := [rank.number for rank in self._ranks if rank.unwatched and rank.exit is None]):
            self._all_watched_at = now
        elif now - self._all_watched_at >= _ATTACH_S:
            self._console.say_once(
                f"not watching {ranks_text(unwatched)}: only the exit status counts", key="unwatched"
            )

    def _store_died(self, cause: str) -> None:
        if self._voice.leaving is None:
            self._console.say(
                f"the process that hosts the store has ended ({plain(cause)}); a restart brings a new one"
            )
