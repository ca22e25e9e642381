"""The agent of one node: it does what the supervisor says, one stage at a time.

While nobody answers, it does what `solitude` says. How workers come to be is left to `launching` and `escorting`.
"""

from __future__ import annotations

import abc
import asyncio
import enum
import functools
import gc
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from pathlib import Path

from nccl_supervisor.agent.launched.launch import LaunchError
from nccl_supervisor.agent.probes import ras
from nccl_supervisor.agent.probes.oom import OomDetector
from nccl_supervisor.agent.runtime.attempt import Attempt
from nccl_supervisor.agent.runtime.clock import TICK_S, Clock
from nccl_supervisor.agent.runtime.console import Console
from nccl_supervisor.agent.runtime.solitude import Solitude
from nccl_supervisor.agent.runtime.voice import Voice
from nccl_supervisor.agent.workers.rank import Rank, Spawn
from nccl_supervisor.agent.workers.recorder import RecorderDumps
from nccl_supervisor.proto.text import blind_spot_text, plain, ranks_text
from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report

_REPORT_EVERY_S = 1.0
_ATTACH_S = 10.0
_CLOSE_S = 3.0
_COLLECT_AFTER_S = 2.0  # Once a warm restart is over.


class Stage(enum.IntEnum):
    """An attempt only moves forward, so an order that comes twice, or late, is dropped."""

    RUNNING = 1
    FENCING = 2
    ENDING = 3


@dataclass(frozen=True)
class Surroundings:
    supervisor: Endpoint
    folder: Path  # This process's own, for sockets.
    dumps_folder: Path
    console: Console
    on_report: Callable[[Report], None]


class Agent(abc.ABC):
    def __init__(self, hello: pb.Hello, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._console = surroundings.console
        self._clock = Clock()
        self._oom = OomDetector()
        self._dumps = RecorderDumps(surroundings.dumps_folder, functools.partial(self._console.say_once, key="dumps"))
        self._work: asyncio.Task[None] | None = None  # That of the stage.
        self._looking: asyncio.Task[None] | None = None
        self._asking_ras: asyncio.Task[None] | None = None
        self._all_watched_at = 0.0
        self._take_job(hello)

    async def is_fit(self) -> bool:
        """Only an agent that starts the workers may refuse to."""
        return True

    @abc.abstractmethod
    async def run(self) -> int:
        """Returns the process's exit status."""

    @abc.abstractmethod
    def stop(self, number: int) -> None:
        """A signal that ends this node's part."""

    @abc.abstractmethod
    def pass_on(self, number: int) -> None:
        """A signal that is meant for the script, such as a scheduler's warning."""

    @abc.abstractmethod
    async def _start(self, attempt: Attempt) -> None:
        """Give the attempt its ranks."""

    @abc.abstractmethod
    async def _stop(self, number: int, attempt: Attempt) -> None:
        """Let the workers end in their own time, then tear down."""

    @abc.abstractmethod
    async def _get_ready(self, ready: pb.Ready, survivors: list[int]) -> None:
        """After a teardown: prepare for the next attempt, and complete the answer."""

    @abc.abstractmethod
    def _tick(self, now: float) -> None:
        """Called several times a second. May set `_exit_status`."""

    @abc.abstractmethod
    def _printed_here(self, rank: int) -> bool:
        """Whether the rank's stderr goes where ours does."""

    def _take_job(self, hello: pb.Hello) -> None:
        self._job = hello.job
        self._voice = Voice(self._surroundings.supervisor, hello, self._obey)
        self._solitude = Solitude(hello.job, self._voice, self._clock.now())
        self._stage = Stage.ENDING
        self._exit_status: int | None = None

    @property
    def _ranks(self) -> list[Rank]:
        return list(self._voice.attempt.ranks.values()) if self._voice.attempt else []

    @property
    def _busy(self) -> bool:
        return self._work is not None and not self._work.done()

    async def _serve_job(self, close: Callable[[], Coroutine[None, None, None]] | None = None) -> int:
        uplink = asyncio.create_task(self._voice.uplink.run())
        try:
            return await self._watch()
        finally:
            for task in filter(None, (self._work, self._looking, self._asking_ras)):
                task.cancel()
            if close:
                await close()
            uplink.cancel()
            await asyncio.wait([uplink], timeout=_CLOSE_S)
            self._dumps.flush(_CLOSE_S)

    async def _watch(self) -> int:
        reported_at = self._clock.now()
        while not await self._clock.until(lambda: self._exit_status is not None, TICK_S):
            now = self._clock.now()
            decision = self._solitude.review(now, busy=self._busy, ordered=self._stage > Stage.RUNNING)
            if decision.say:
                self._console.say(decision.say)
            if decision.exit_status is not None:
                return decision.exit_status
            self._tick(now)
            if now - reported_at >= _REPORT_EVERY_S - TICK_S / 2:
                reported_at = now
                self._oom.tick()
                self._voice.report()
                self._mention_unwatched(now)
                alone = self._solitude.alone_s(now) > _REPORT_EVERY_S
                if alone and self._voice.attempt and self._stage == Stage.RUNNING:
                    self._watch_alone(self._voice.attempt, now)
        return self._exit_status or 0

    def _watch_alone(self, attempt: Attempt, now: float) -> None:
        if reason := self._solitude.overdue(attempt, now):
            self._console.say(f"{reason} while no supervisor answers, so this node ends its workers")
            self._begin(Stage.ENDING, functools.partial(self._give_up, reason))
        elif any(worker.heartbeat.seems_waiting for rank in self._ranks if (worker := rank.listening)):
            self._begin_look(attempt, pb.LookRequest(id=self._voice.look_id + 1))

    # Orders

    def _obey(self, message: pb.SupervisorMessage) -> None:
        kind, attempt, hello = message.WhichOneof("body"), self._voice.attempt, self._voice.hello
        if kind == "welcome":
            hello.job.id, hello.joined = message.welcome.job_id, True
            self._solitude.host_node = message.welcome.host_node
        elif kind == "notice":
            self._show(message.notice)
        elif kind == "hold_s":
            self._solitude.hold(self._clock.now() + message.hold_s)
        elif kind == "report":
            self._voice.keep(message.report)
            self._surroundings.on_report(message.report)
        elif kind == "end":
            self._end(message.end.exit_status)
        elif kind == "start":
            if attempt is None or (message.attempt > attempt.number and attempt.over):
                self._begin_attempt(Attempt(message.attempt, message.start, self._clock))
        elif attempt is not None and message.attempt == attempt.number:
            if message.HasField("plan"):
                hello.plan.CopyFrom(message.plan)
            self._obey_in_attempt(kind, message, attempt)

    def _obey_in_attempt(self, kind: str | None, message: pb.SupervisorMessage, attempt: Attempt) -> None:
        if kind == "look":
            self._begin_look(attempt, message.look)
        elif kind == "ask_ras":
            if self._asking_ras is None or self._asking_ras.done():
                self._asking_ras = asyncio.create_task(self._ask_ras(attempt))
        elif kind == "fence":
            self._begin(Stage.FENCING, self._fence)
        elif kind == "teardown" or (kind == "stop" and self._stage == Stage.FENCING):  # The fenced can save nothing.
            self._begin(Stage.ENDING, functools.partial(self._tear_down, message.teardown))
        elif kind == "stop":
            self._begin(Stage.ENDING, functools.partial(self._stop, message.stop.signal))

    def _end(self, exit_status: int) -> None:
        self._exit_status = exit_status
        self._clock.notify()

    def _begin_attempt(self, attempt: Attempt) -> None:
        if self._voice.attempt:  # Its ranks hold their evidence in cycles, and the collector seldom runs by itself.
            asyncio.get_running_loop().call_later(_COLLECT_AFTER_S, gc.collect)
        self._voice.begin(attempt)
        self._enter(Stage.RUNNING, self._start, attempt)

    def _begin(self, stage: Stage, work: Callable[[Attempt], Coroutine[None, None, None]]) -> None:
        if stage > self._stage and self._voice.attempt:
            self._enter(stage, work, self._voice.attempt)

    def _enter(self, stage: Stage, work: Callable[[Attempt], Coroutine[None, None, None]], attempt: Attempt) -> None:
        async def do() -> None:
            try:
                await work(attempt)
            except Exception as error:
                expected = isinstance(error, OSError | LaunchError)
                self._stage = Stage.ENDING
                self._voice.leave(pb.Leaving(reason=str(error) if expected else f"a bug in the agent: {error!r}"))
                await attempt.kill()
                self._voice.stand(pb.AgentMessage(ready=pb.Ready()))

        self._stage = stage
        self._voice.stand(None)
        if self._work:
            self._work.cancel()
        self._work = asyncio.create_task(do())

    def _begin_look(self, attempt: Attempt, request: pb.LookRequest) -> None:
        async def look() -> None:
            await attempt.look(request)
            if attempt is self._voice.attempt:
                self._voice.look_id = request.id
                self._voice.report()

        if self._looking:
            self._looking.cancel()
        self._looking = asyncio.create_task(look())

    async def _ask_ras(self, attempt: Attempt) -> None:
        workers = {rank.number: rank.worker for rank in attempt.ranks.values() if rank.worker and rank.exit is None}
        address = next(filter(None, (worker.links["ras_address"] for worker in workers.values())), "")
        pids = {number: worker.pid for number, worker in workers.items()}
        answer = await ras.ask(address, attempt.start.world_size, pids)
        if attempt is self._voice.attempt:
            self._voice.tell_ras(answer)

    # Stages

    async def _fence(self, attempt: Attempt) -> None:
        await attempt.fence(self._job.shutdown_timeout_s)
        self._voice.stand(pb.AgentMessage(fenced=pb.Fenced()))

    async def _give_up(self, reason: str, attempt: Attempt) -> None:
        await attempt.fence(self._job.shutdown_timeout_s)
        await self._tear_down(pb.Teardown(abort=True), attempt, gave_up=reason)

    async def _tear_down(self, order: pb.Teardown, attempt: Attempt, gave_up: str = "") -> None:
        ready, began_at = pb.Ready(gave_up=gave_up), self._clock.now()
        if order.abort:
            ready.aborted = await attempt.abort()
            ready.abort_s = self._clock.now() - began_at
        if attempt.fenced:
            dumps = {rank.number: rank.worker.recorder for rank in self._ranks if rank.worker and rank.worker.recorder}
            ready.recorder_dumps = self._dumps.keep(self._job.id, attempt.number, dumps)
        if survivors := await attempt.kill():
            attempt.ranks.clear()
        if not gave_up:
            self._voice.report()
        await self._get_ready(ready, survivors)
        self._voice.stand(pb.AgentMessage(ready=ready))

    # The ranks and the log

    def _make_rank(self, number: int, spawn: Spawn) -> Rank:
        def warn(text: str) -> None:
            self._console.say_once(f"rank {number}: {plain(text)}", key=text)

        return Rank(number, spawn, self._clock, self._oom, self._note_news, warn)

    def _note_news(self, rank: Rank) -> None:
        self._clock.notify()
        self._voice.note_news(rank)
        for spot in rank.worker.blind_spots if rank.worker else ():
            self._console.say_once(blind_spot_text(spot), key=f"blind {spot.cause} {spot.backend}")

    def _show(self, notice: pb.Notice) -> None:
        if notice.traceback and not self._printed_here(notice.traceback_rank):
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
