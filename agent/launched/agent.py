"""The agent of `supervisor run`, which starts the workers and their store, and owns their processes."""

from __future__ import annotations

import signal

from nccl_supervisor.agent.core import actions
from nccl_supervisor.agent.core.events import BecameReady, MustLeave, PairChecked
from nccl_supervisor.agent.core.state import Stage
from nccl_supervisor.agent.launched.launch import UNFIT_STATUS, Launch, LaunchError
from nccl_supervisor.agent.launched.logs import Logs
from nccl_supervisor.agent.launched.pair_check import PairTester
from nccl_supervisor.agent.launched.spawner import Spawner
from nccl_supervisor.agent.launched.store import StoreHost
from nccl_supervisor.agent.probes.cpu_contention import CpuContention
from nccl_supervisor.agent.probes.health import GpuHealth, unfitness
from nccl_supervisor.agent.runtime.agent import Agent, Surroundings
from nccl_supervisor.agent.runtime.attempt import Attempt
from nccl_supervisor.proto.text import plain, ranks_text
from nccl_supervisor.proto.timeouts import KILL_S
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report

_HEALTH_HOLDS_S = 1.0
_TEND_EVERY_S = 0.9


class LaunchedAgent(Agent):
    """Also holds the spawner, the store and the health check."""

    def __init__(self, launch: Launch, logs: Logs, hello: pb.Hello, surroundings: Surroundings) -> None:
        super().__init__(hello, surroundings)
        self._workers = launch.workers
        self._logs = logs
        self._health = GpuHealth(launch.environment)
        self._store = StoreHost(launch, self._store_died)
        self._spawner = Spawner(launch, hello.job, surroundings.folder, logs, self._console, self._clock)
        self._kept.reclaimable = lambda: self._spawner.standbys.bytes
        self._contention = CpuContention()
        self._pair_tester = PairTester(launch, lambda answer: self._handle(PairChecked(answer)))
        self._state.hello.checks_pairs = True
        self._recorder.record.log_folder = plain(str(logs.folder)) if logs.kept else ""
        self._checked_at = self._tended_at = 0.0

    async def is_fit(self) -> bool:
        self._recorder.note_health(checks := await self._health.check())
        if reason := plain(unfitness(checks)):
            self._console.say(f"this node is unfit to train: {reason}. `supervisor doctor` shows more.")
            self._handle(MustLeave(pb.Leaving(reason=reason, unfit=True)))
        self._checked_at = self._clock.now()
        return not reason

    async def run(self) -> int:
        self._handle(BecameReady(pb.Ready(store=self._store.address)))
        status = await self._serve_job(self._close)
        leaving = self._state.leaving or pb.Leaving()
        # An unfit node that has stayed on to supervise shares in the job's success.
        return 128 + leaving.signal if leaving.signal else UNFIT_STATUS if leaving.unfit and status else status

    def stop(self, number: int) -> None:
        """A second Ctrl-C cuts short the time to save."""
        if not (self._state.leaving and self._state.leaving.signal):
            keeps_steps = any(rank.keeping.is_used for rank in self._ranks)
            self._handle(MustLeave(pb.Leaving(signal=number), keeps_steps))
        elif number == signal.SIGINT and self._state.stage == Stage.READY:
            self._console.say("leaving at once, so kept state that was being written or handed over is lost")
            self._end(128 + number)
        elif number == signal.SIGINT:
            for rank in self._ranks:
                rank.tree.kill()

    def pass_on(self, number: int) -> None:
        if deaf := [rank.number for rank in self._ranks if not rank.pass_on(number) and rank.exit is None]:
            name = signal.Signals(number).name
            self._console.say_once(f"{name} was not passed to {ranks_text(deaf)}: no handler is set")

    def _perform(self, action: actions.Action) -> None:
        if isinstance(action, actions.CheckPair):
            self._pair_tester.obey(action.order)
        else:
            super()._perform(action)

    def _tick(self, now: float) -> None:
        if self._state.leaving and self._state.stage == Stage.READY:
            self._spawner.standbys.discard_all()  # The node may stay on for weeks, to supervise.
        if self._attempt and self._state.stage == Stage.RUNNING and now - self._tended_at >= _TEND_EVERY_S:
            self._tended_at = now
            if not self._busy:
                self._spawner.tend_standbys(self._attempt)
            beside_standbys = [rank.tree.pid for rank in self._ranks] if self._spawner.standbys.loading else []
            self._slowed_by_standbys = self._contention.since_last_call(beside_standbys, now)

    async def _start(self, attempt: Attempt) -> None:
        self._recorder.note_seat(attempt.number, attempt.start.first_rank, self._workers, self._logs.patterns)
        await self._pair_tester.close()
        # A spare may have waited for days since its last check.
        if self._clock.now() - self._checked_at > _HEALTH_HOLDS_S and not await self.is_fit():
            raise LaunchError("unfit")
        if attempt.start.node_rank == 0:
            self._store.serve()
        await self._spawner.start(attempt, self._make_rank)
        self._admit_to_keeping(attempt)
        self._observe()

    async def _stop(self, number: int, attempt: Attempt) -> None:
        if late := await attempt.stop(number, self._job.shutdown_timeout_s):
            limit = f"--shutdown-timeout ({self._job.shutdown_timeout_s:g} s)"
            self._console.say(f"killing {ranks_text(late)}, still running after {limit}")
        await self._tear_down(pb.Teardown(), attempt)

    async def _get_ready(self, ready: pb.Ready, survivors: list[int]) -> None:
        if survivors:
            reason = f"{ranks_text(survivors)} outlived SIGKILL by {KILL_S:g} s"
            self._handle(MustLeave(pb.Leaving(reason=reason, unfit=True)))
        ending = self._state.hello.plan.state
        if self._state.leaving is None and ending != Report.SUCCEEDED:
            fit = await self.is_fit()  # After a failure, our exit status tells a scheduler whether to blame the node.
            if fit and ending != Report.FAILED:
                await self._store.renew()
        ready.store.CopyFrom(self._store.address)

    async def _close(self) -> None:
        self._spawner.standbys.discard_all()
        if self._attempt:
            await self._attempt.kill()
        await self._pair_tester.close()
        await self._store.close()
        await self._spawner.close()

    def _printed_here(self, rank: int) -> bool:
        local_rank = rank - self._state.hello.start.first_rank
        return bool(self._attempt) and 0 <= local_rank < self._workers and self._logs.shows_stderr(local_rank)

    def _store_died(self, cause: str) -> None:
        if self._state.leaving is None:
            self._console.say(
                f"the process that hosts the store has ended ({plain(cause)}); a restart brings a new one"
            )
