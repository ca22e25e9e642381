"""This node's ranks in one attempt, and the stages that end them. Every stage has a deadline."""

from __future__ import annotations

import asyncio
import contextlib
import signal
from collections.abc import Callable

from nccl_supervisor.agent.core.events import RankWait, WaitsSeen
from nccl_supervisor.agent.probes import activity, ras
from nccl_supervisor.agent.runtime.clock import Clock
from nccl_supervisor.agent.runtime.saves import Saves
from nccl_supervisor.agent.workers import checks
from nccl_supervisor.agent.workers.rank import Rank
from nccl_supervisor.ncclext.shared.messages import AgentMessage
from nccl_supervisor.proto.timeouts import ABORT_S, AGENT_FENCE_S, AGENT_LOOK_S, KILL_S
from nccl_supervisor.proto.v1.checks_pb2 import Question
from nccl_supervisor.proto.v1.observation_pb2 import Look, PendingSave, RasAnswer
from nccl_supervisor.proto.v1.supervisor_pb2 import LookRequest, Start


class Attempt:
    """The attempt's number and Start, and this node's ranks by number."""

    def __init__(self, number: int, start: Start, clock: Clock) -> None:
        self.number = number
        self.start = start
        self.ranks: dict[int, Rank] = {}
        self.saves = Saves(self.ranks, clock)
        self._clock = clock

    def waits(self) -> WaitsSeen:
        waits = []
        for rank in self.ranks.values():
            if (worker := rank.listening) and worker.heartbeat.seems_waiting:
                look = worker.look or Look()
                timeout_s = max([look.call.timeout_s, *(group.timeout_s for group in look.groups)])
                waits.append(RankWait(rank.number, min(look.parked_s, worker.heartbeat.still_s), timeout_s))
        return WaitsSeen(waits, paused=any(map(_is_paused, self.ranks.values())))

    def ask(self, question: Question) -> None:
        for number in question.ranks:
            if (rank := self.ranks.get(number)) and rank.worker:
                rank.worker.send({"question": checks.for_worker(question)})

    async def ask_ras(self) -> RasAnswer:
        workers = {rank.number: rank.worker for rank in self.ranks.values() if rank.worker and rank.exit is None}
        address = next(filter(None, (worker.links["ras_address"] for worker in workers.values())), "")
        return await ras.ask(address, self.start.world_size, {number: worker.pid for number, worker in workers.items()})

    async def look(self, request: LookRequest) -> None:
        """Returns when the ranks that can answer have, or when they have had long enough."""
        message: AgentMessage = {
            "look": {"id": request.id, "deep": request.deep, "evidence": request.evidence, "locate": request.locate}
        }
        for rank in self.ranks.values():
            if worker := rank.listening:
                worker.send(message if rank.tree.visible else {**message, "measure": True})

        def answered() -> bool:
            workers = (rank.listening for rank in self.ranks.values())
            return all(worker is None or worker.answered == request.id for worker in workers)

        mute = [rank for rank in self.ranks.values() if request.deep and rank.exit is None and not rank.listening]
        await asyncio.gather(
            self._clock.until(answered, AGENT_LOOK_S), self._measure(answered), *(rank.dump_stacks() for rank in mute)
        )

    async def fence(self, save_timeout_s: float) -> None:
        """Afterwards no rank runs user code: each is fenced, or has been sent SIGKILL."""
        deadline = self._clock.now() + save_timeout_s
        await asyncio.gather(
            *(self._fence(rank, save_timeout_s) for rank in self.ranks.values()), self._finish_saves(deadline)
        )
        self.saves.note_cut()
        # Not before the rest are fenced, or they would fail on the closed connections and bury the cause.
        for rank in self.ranks.values():
            if not (rank.worker and rank.worker.abortable):
                rank.tree.kill()

    async def abort(self) -> int:
        """Returns how many ranks did."""
        workers = [rank.worker for rank in self.ranks.values() if rank.worker and rank.worker.abortable]
        for worker in workers:
            worker.send({"abort": True})
        await self._clock.until(lambda: all(w.aborted is not None or not w.connected for w in workers), ABORT_S)
        return sum(bool(worker.aborted) for worker in workers)

    async def stop(self, number: int, save_timeout_s: float) -> list[int]:
        """Pass on a signal and give the workers time to act on it. Returns the ranks that are still running.

        While a save is under way, the signal reaches only the workers that have a handler, and none of their children.
        """
        await self._clock.until(
            lambda: all(rank.tree.pid or rank.tree.gone for rank in self.ranks.values()), AGENT_FENCE_S
        )
        deadline, told = self._clock.now() + save_timeout_s, []
        if await self.saves.find():
            told = [rank for rank in self.ranks.values() if rank.has_handler(number)]
            for rank in told:
                rank.signal_without_children(number)
                rank.keeping.let_go_on()
            await self.saves.finish(deadline, to_hold=[rank for rank in self.ranks.values() if rank not in told])
        for rank in self.ranks.values():
            if rank not in told:
                rank.cut_save = rank.pending_save
                rank.tree.signal_group(number)
            rank.tree.signal_group(signal.SIGCONT)  # A stopped worker would never see it.
            rank.keeping.let_go_on()
        left_s = max(deadline - self._clock.now(), min(save_timeout_s, AGENT_FENCE_S))
        await self._clock.until(lambda: all(rank.finished for rank in self.ranks.values()), left_s)
        if await self.saves.find():  # A handler may have left one behind, in another process.
            await self.saves.finish(deadline, to_hold=())
        return [rank.number for rank in self.ranks.values() if not rank.finished]

    async def kill(self) -> list[int]:
        """Returns the ranks whose processes would not die."""
        self.saves.note_cut()
        for rank in self.ranks.values():
            rank.tree.kill()
        await self._clock.until(lambda: all(rank.tree.gone and rank.exit for rank in self.ranks.values()), KILL_S)
        return [rank.number for rank in self.ranks.values() if not rank.tree.gone]

    async def _finish_saves(self, deadline: float) -> None:
        """The workers hold back further saves by themselves."""
        if await self.saves.find():
            await self.saves.finish(deadline, to_hold=())

    async def _fence(self, rank: Rank, save_timeout_s: float) -> None:
        worker = rank.worker
        if worker is None or not worker.connected:
            return
        worker.send({"fence_within_s": save_timeout_s})
        deadline = self._clock.now() + save_timeout_s + AGENT_FENCE_S

        def settled() -> bool:
            return worker.abortable is not None or not worker.connected

        await self._clock.until(lambda: settled() or worker.silent, deadline - self._clock.now())
        if worker.silent and not settled():  # Some writers hold the GIL for a whole file.
            await rank.dump_stacks()  # An earlier dump may be from before the save began.
            if rank.dump_shows_save:
                worker.pending_save = worker.pending_save or PendingSave()
                await self._clock.until(settled, deadline - self._clock.now())

    async def _measure(self, answered: Callable[[], bool]) -> None:
        now = self._clock.now()
        due = {n: rank for n, rank in self.ranks.items() if rank.exit is None and rank.meter.is_due(now)}
        if not all(rank.tree.visible for rank in due.values()):
            await self._clock.until(answered, AGENT_LOOK_S)
        if trees := {number: tree for number, rank in due.items() if (tree := rank.to_measure())}:
            workers = {rank.tree.pid for rank in self.ranks.values()}
            measuring = asyncio.to_thread(activity.measure, trees, self.start.store.port, workers)
            with contextlib.suppress(asyncio.TimeoutError):
                for number, usage in (await asyncio.wait_for(measuring, AGENT_LOOK_S)).items():
                    due[number].meter.add(usage, now)


def _is_paused(rank: Rank) -> bool:
    worker = rank.worker
    if worker is None or rank.exit:
        return False
    debugging = worker.look is not None and worker.look.doing == Look.DEBUGGING
    return worker.paused or debugging or (rank.tree.visible and activity.stop_state(worker.pid)[1])
