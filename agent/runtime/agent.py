"""The runtime of one node's agent. It owns the processes and the stream, and carries out what `agent/core` decides.

How workers come to be is left to `launched` and `external`.
"""

from __future__ import annotations

import abc
import asyncio
import functools
import gc
import math
import time
from collections.abc import Callable, Coroutine, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from nccl_supervisor.agent.core import actions, events, offline
from nccl_supervisor.agent.core.state import NodeState, Stage
from nccl_supervisor.agent.core.step import step
from nccl_supervisor.agent.keeping.memory import KeptMemory
from nccl_supervisor.agent.keeping.node import KeepSettings, NodeKeeper
from nccl_supervisor.agent.launched.launch import LaunchError
from nccl_supervisor.agent.probes.oom import OomDetector
from nccl_supervisor.agent.runtime.attempt import Attempt
from nccl_supervisor.agent.runtime.clock import TICK_S, Clock
from nccl_supervisor.agent.runtime.console import Console
from nccl_supervisor.agent.runtime.record import Recorder
from nccl_supervisor.agent.runtime.uplink import Uplink
from nccl_supervisor.agent.workers import unheard
from nccl_supervisor.agent.workers.rank import Rank, Spawn
from nccl_supervisor.agent.workers.recorder import RecorderDumps
from nccl_supervisor.proto.redaction import Secrets
from nccl_supervisor.proto.text import blind_spot_text, plain, ranks_text
from nccl_supervisor.proto.tracing import trace
from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report

_REPORT_EVERY_S = 1.0
_ATTACH_S = 10.0
_SEARCH_EVERY_S = 5.0  # For a trainer that we do not hear, while a rank has no group.
_NEXT_PROMPT_S = 2.0  # A rank that is stepped through runs for a moment between two prompts.
_CLOSE_S = 3.0
_COLLECT_AFTER_S = 2.0  # Once a warm restart is over.

_Work = Callable[[Attempt], Coroutine[None, None, None]]


@dataclass(frozen=True)
class Surroundings:
    """What the process around an agent gives it."""

    supervisor: Endpoint
    folder: Path  # This process's own, for sockets.
    dumps_folder: Path
    console: Console
    on_report: Callable[[Report], None]
    keeping: KeepSettings = field(default_factory=KeepSettings)
    command: Sequence[str] = ()  # This process's.
    secrets: Secrets = field(default_factory=Secrets)


class Agent(abc.ABC):
    """Holds the node's state, its current attempt, its stream, and the tasks that work on the attempt."""

    def __init__(self, hello: pb.Hello, surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        self._console = surroundings.console
        self._clock = Clock()
        self._oom = OomDetector()
        self._dumps = RecorderDumps(surroundings.dumps_folder, functools.partial(self._console.say_once, key="dumps"))
        self._work: asyncio.Task[None] | None = None  # That of the stage.
        self._looking: asyncio.Task[None] | None = None
        self._asking_ras: asyncio.Task[None] | None = None
        self._kept = KeptMemory(surroundings.keeping.memory)
        self._ranks_with_news: set[Rank] = set()
        self._slowed_by_standbys = False
        self._all_watched_at = 0.0
        self._debugged_at = -math.inf
        self._searched_at = 0.0
        self._searching: asyncio.Task[None] | None = None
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
        """Called several times a second."""

    @abc.abstractmethod
    def _printed_here(self, rank: int) -> bool:
        """Whether the rank's stderr goes where ours does."""

    def _take_job(self, hello: pb.Hello) -> None:
        self._job = hello.job
        self._keeper = NodeKeeper(
            self._surroundings.keeping, self._kept, hello, self._clock, self._console.say_once, self._handle
        )
        self._keeper.expects_state = self._expects_state
        # The serials begin above those of a sidecar that came before.
        self._state = NodeState(hello, connected_at=self._clock.now(), serial=time.monotonic_ns() // 1000)
        self._uplink = Uplink(self._surroundings.supervisor, self._handle)
        self._recorder = Recorder(hello.node, self._surroundings.command, self._surroundings.secrets, self._handle)
        self._attempt: Attempt | None = None
        self._exit_status: int | None = None

    @property
    def _ranks(self) -> list[Rank]:
        return list(self._attempt.ranks.values()) if self._attempt else []

    @property
    def _busy(self) -> bool:
        return self._work is not None and not self._work.done()

    async def _serve_job(self, close: Callable[[], Coroutine[None, None, None]] | None = None) -> int:
        self._recorder.start()
        uplink = asyncio.create_task(self._uplink.run())
        try:
            return await self._tick_until_exit()
        finally:
            for task in filter(None, (self._work, self._looking, self._asking_ras)):
                task.cancel()
            self._keeper.close()
            self._recorder.close()
            if close:
                await close()
            uplink.cancel()
            await asyncio.wait([uplink], timeout=_CLOSE_S)
            self._dumps.flush(_CLOSE_S)

    async def _tick_until_exit(self) -> int:
        reported_at = self._clock.now()
        while not await self._clock.until(lambda: self._exit_status is not None, TICK_S):
            statuses = [rank.exit.status if rank.exit else None for rank in self._ranks]
            self._handle(events.Tick(self._uplink.link, statuses, self._busy))
            if self._exit_status is not None:
                break
            self._tick(now := self._clock.now())
            self._leave_terminal_to_debugger(now)
            if now - reported_at >= _REPORT_EVERY_S - TICK_S / 2:
                reported_at = now
                self._oom.tick()
                self._observe()
                self._mention_unwatched(now)
                if self._attempt and offline.watches_alone(self._state, now):
                    self._handle(self._attempt.waits())
        return self._exit_status or 0

    # Events and actions

    def _handle(self, event: events.Event) -> None:
        to_do = step(self._state, event, self._clock.now())
        if to_do or not isinstance(event, events.Tick):
            trace("node", event, to_do)
        for action in to_do:
            self._perform(action)

    def _perform(self, action: actions.Action) -> None:
        match action:
            case actions.Send(message):
                self._uplink.send(message)
            case actions.ObserveRanks(whole):
                self._observe(whole=whole)
            case actions.Show(notice):
                self._show(notice)
            case actions.ReadLog(request):
                self._recorder.serve(request)
            case actions.WriteReport(report):
                self._surroundings.on_report(report)
            case actions.StartWorkers(number, start):
                self._begin_attempt(Attempt(number, start, self._clock))
            case actions.FenceWorkers():
                self._begin(self._fence)
            case actions.EndWorkers(order):
                self._begin(functools.partial(self._tear_down, order))
            case actions.StopWorkers(number):
                self._begin(functools.partial(self._stop, number))
            case actions.GiveUp():
                self._begin(functools.partial(self._give_up, action))
            case actions.GiveUpSaves() if self._attempt:
                self._attempt.saves.give_up()
            case actions.SignalLauncher(number):
                self.stop(number)
            case actions.LookAtRanks(request):
                self._begin_look(request)
            case actions.AskRas():
                if self._asking_ras is None or self._asking_ras.done():
                    self._asking_ras = asyncio.create_task(self._ask_ras())
            case actions.AskRanks(question) if self._attempt:
                self._attempt.ask(question)
            case actions.PassOnKeepOrder(order):
                self._keeper.obey(order)
            case actions.UseDisk(order):
                self._keeper.use_disk(order)
            case actions.ForgetKeptState():
                self._keeper.forget()
            case actions.Exit(status):
                self._end(status)

    def _end(self, exit_status: int) -> None:
        self._exit_status = exit_status
        self._clock.notify()

    def _begin_attempt(self, attempt: Attempt) -> None:
        if self._attempt:  # Its ranks hold their evidence in cycles, and the collector seldom runs by itself.
            asyncio.get_running_loop().call_later(_COLLECT_AFTER_S, gc.collect)
        self._attempt = attempt
        self._begin(self._start)

    def _begin(self, work: _Work) -> None:
        async def do(attempt: Attempt) -> None:
            try:
                await work(attempt)
            except Exception as error:
                expected = isinstance(error, OSError | LaunchError)
                self._handle(events.Failed(str(error) if expected else f"a bug in the agent: {error!r}"))
                await attempt.kill()
                self._keeper.end_attempt()
                self._handle(events.BecameReady(pb.Ready()))

        assert self._attempt is not None
        if self._work:
            self._work.cancel()
        self._work = asyncio.create_task(do(self._attempt))

    def _begin_look(self, request: pb.LookRequest) -> None:
        async def look(attempt: Attempt) -> None:
            await attempt.look(request)
            if attempt is self._attempt:
                self._handle(events.Looked(request.id))

        assert self._attempt is not None
        if self._looking:
            self._looking.cancel()
        self._looking = asyncio.create_task(look(self._attempt))

    async def _ask_ras(self) -> None:
        if attempt := self._attempt:
            answer = await attempt.ask_ras()
            if attempt is self._attempt:
                self._handle(events.RasAnswered(answer))

    def _observe(self, only: Iterable[Rank] | None = None, *, whole: bool = False) -> None:
        if ranks := self._ranks if only is None else list(only):
            seen = [rank.observation(whole=whole) for rank in ranks]
            heard = ranks if self._uplink.link.connected else []  # Digests are sent only once.
            checks = [each for rank in heard if rank.worker for each in rank.worker.checks.take(rank.number)]
            for each in seen:
                self._recorder.hide_secrets(each)
            self._handle(events.Observed(seen, self._slowed_by_standbys, checks))

    # Stages

    async def _fence(self, attempt: Attempt) -> None:
        await attempt.fence(self._job.shutdown_timeout_s)
        self._handle(events.Fenced())

    async def _give_up(self, decision: actions.GiveUp, attempt: Attempt) -> None:
        await attempt.fence(self._job.shutdown_timeout_s)
        await self._tear_down(pb.Teardown(abort=decision.abort), attempt, gave_up=decision.reason)

    async def _tear_down(self, order: pb.Teardown, attempt: Attempt, gave_up: str = "") -> None:
        ready, began_at = pb.Ready(gave_up=gave_up), self._clock.now()
        if order.abort:
            ready.aborted = await attempt.abort()
            ready.abort_s = self._clock.now() - began_at
        if self._state.fenced:
            dumps = {rank.number: rank.worker.recorder for rank in self._ranks if rank.worker and rank.worker.recorder}
            ready.recorder_dumps = self._dumps.keep(self._job.id, attempt.number, dumps)
        if survivors := await attempt.kill():
            attempt.ranks.clear()
        if not gave_up:
            self._observe()
        self._keeper.end_attempt()
        ends_job = bool(self._state.leaving) or self._state.hello.plan.state != Report.WAITING
        await self._recorder.end_attempt(attempt.number, ends_job=ends_job)
        await self._get_ready(ready, survivors)
        self._handle(events.BecameReady(ready))

    # The ranks and the log

    def _make_rank(self, number: int, spawn: Spawn) -> Rank:
        def warn(text: str) -> None:
            self._console.say_once(f"rank {number}: {plain(text)}", key=text)

        return Rank(number, spawn, self._clock, self._oom, self._note_news, warn, self._keeper.make_link)

    def _admit_to_keeping(self, attempt: Attempt) -> None:
        """Once the attempt has its ranks."""
        self._keeper.begin_attempt({number: rank.keeping for number, rank in attempt.ranks.items()})

    def _expects_state(self) -> bool:
        """Whether `keep()` should wait for the supervisor's word, though this node holds nothing."""
        has_source = bool(self._state.attempt) or self._surroundings.keeping.folder is not None
        return has_source and not self._state.supervisor_cannot_move and self._uplink.link.connected

    def _note_news(self, rank: Rank) -> None:
        self._clock.notify()
        if not self._ranks_with_news:
            asyncio.get_running_loop().call_soon(self._observe_news)
        self._ranks_with_news.add(rank)
        if rank.worker and rank.worker.connected and rank.tree.visible:
            self._recorder.note_worker(rank.worker.pid)
        if rank.keeping.is_used and self._state.supervisor_cannot_keep:
            self._console.say_once("keep() keeps nothing, since the supervisor is of an earlier release. Upgrade it.")
        elif rank.keeping.is_used and self._surroundings.keeping.folder and self._state.supervisor_cannot_move:
            self._console.say_once("--keep-dir is not used, since the supervisor is of an earlier release. Upgrade it.")
        for spot in rank.worker.blind_spots if rank.worker else ():
            self._console.say_once(blind_spot_text(spot), key=f"blind {spot.cause} {spot.backend}")

    def _observe_news(self) -> None:
        current = self._attempt.ranks if self._attempt else {}
        ranks, self._ranks_with_news = self._ranks_with_news, set()
        self._observe(rank for rank in ranks if current.get(rank.number) is rank)

    def _show(self, notice: pb.Notice) -> None:
        if notice.incident_at and self._attempt:
            self._recorder.note_incident(notice, self._attempt.number)
        if notice.traceback and not self._printed_here(notice.traceback_rank):
            lines = notice.traceback.splitlines()
            self._console.write("".join(f"[rank{notice.traceback_rank}]: {plain(line)}\n" for line in lines).encode())
        self._console.say("\n".join(map(plain, notice.text.split("\n"))))

    def _leave_terminal_to_debugger(self, now: float) -> None:
        if any(worker.heartbeat.in_debugger for rank in self._ranks if (worker := rank.listening)):
            self._debugged_at = now
        if now - self._debugged_at < _NEXT_PROMPT_S and self._state.stage == Stage.RUNNING:
            self._console.hold_our_lines()
        else:
            self._console.release_our_lines()

    async def _mention_unheard(self, attempt: Attempt) -> None:
        roots = {number: rank.tree.root_pid for number, rank in attempt.ranks.items() if rank.has_no_group}
        attached = {pid for rank in attempt.ranks.values() for pid in rank.attached_pids}
        if roots and (ranks := await asyncio.to_thread(unheard.find, roots, attached, attempt.start.store.port)):
            self._console.say_once(
                f"not watching the trainer below {ranks_text(ranks)}: only its wrapper's exit status counts. Install "
                "this package for the trainer's Python, and pass the NCCL_SUPERVISOR_ variables on to it.",
                key="unheard",
            )

    def _mention_unwatched(self, now: float) -> None:
        if self._attempt and now - self._searched_at >= _SEARCH_EVERY_S:
            self._searched_at, self._searching = now, asyncio.create_task(self._mention_unheard(self._attempt))
        if not (unwatched := [rank.number for rank in self._ranks if rank.unwatched and rank.exit is None]):
            self._all_watched_at = now
        elif now - self._all_watched_at >= _ATTACH_S:
            self._console.say_once(
                f"not watching {ranks_text(unwatched)}: only the exit status counts", key="unwatched"
            )
