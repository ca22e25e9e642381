"""Lets the saves that are under way finish before an attempt's workers are ended."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Collection, Mapping

from nccl_supervisor.agent.runtime.clock import Clock
from nccl_supervisor.agent.workers import child_saves
from nccl_supervisor.agent.workers.decoding import decode
from nccl_supervisor.agent.workers.rank import Rank
from nccl_supervisor.ncclext.shared import frames, save_stacks
from nccl_supervisor.ncclext.shared.frames import Place
from nccl_supervisor.proto.timeouts import AGENT_FENCE_S, AGENT_LOOK_S
from nccl_supervisor.proto.v1.observation_pb2 import Frame, PendingSave

_LOOK_EVERY_S = 0.25


class Saves:
    """Whether the supervisor has given the saves up, and since when those in child processes stand in a collective.

    A worker tells us of a save in one of its threads. We look for those in its child processes ourselves, which also
    works when the worker has died.
    """

    def __init__(self, ranks: Mapping[int, Rank], clock: Clock) -> None:
        self._ranks = ranks
        self._clock = clock
        self._given_up = False
        self._some_child_boots = False
        self._in_collective_since: dict[int, tuple[Place, float]] = {}

    def give_up(self) -> None:
        """None of them can finish."""
        self._given_up = True
        for rank in self._ranks.values():
            if rank.worker:
                rank.worker.send({"give_up_save": True})
        self._clock.notify()

    async def find(self) -> bool:
        """Whether any is under way. From now on the workers tell us of every change."""
        workers = [worker for rank in self._ranks.values() if (worker := rank.listening) and worker.tells_of_saves]
        for worker in workers:
            worker.ask_for_save()
        await self._look_at_children()
        await self._clock.until(lambda: not any(each.owes_save for each in workers), AGENT_LOOK_S)
        return self._any_goes_on()

    async def finish(self, deadline: float, *, to_hold: Collection[Rank]) -> None:
        """Call `find` first. The ranks `to_hold` begin no further save once they have one in the background."""
        for rank in self._ranks.values():
            rank.save_is_awaited = True
        while self._any_goes_on() and not self._given_up and (left_s := deadline - self._clock.now()) > 0:
            for rank in to_hold:
                if rank.worker and (save := rank.pending_save) and save.in_background:
                    rank.worker.send({"hold_saves": True})
            await self._clock.until(lambda: not self._any_goes_on() or self._given_up, min(_LOOK_EVERY_S, left_s))
            await self._look_at_children()

    def note_cut(self) -> None:
        """The workers are about to be ended, so what is unfinished now stays so."""
        for rank in self._ranks.values():
            rank.cut_save = rank.pending_save

    def _any_goes_on(self) -> bool:
        return self._some_child_boots or any(rank.is_saving for rank in self._ranks.values())

    async def _look_at_children(self) -> None:
        live = {n: rank for n, rank in self._ranks.items() if rank.tree.visible and not rank.tree.gone}
        workers = {rank.worker.pid for rank in self._ranks.values() if rank.worker}
        roots = {number: rank.tree.root_pid for number, rank in live.items()}
        reading = asyncio.to_thread(child_saves.read_stacks, roots, workers)
        with contextlib.suppress(asyncio.TimeoutError):
            found = await asyncio.wait_for(reading, AGENT_FENCE_S)
            self._some_child_boots = any(save_stacks.is_booting(each) for stacks in found.values() for each in stacks)
            for number, rank in self._ranks.items():
                before, rank.child_save = rank.child_save, self._save_in(number, found.get(number, []))
                if before and not rank.child_save and rank.worker and not rank.worker.connected:
                    rank.worker.pending_save = None  # Its process has outlived it, and has finished.

    def _save_in(self, rank: int, stacks: list[list[Place]]) -> PendingSave | None:
        saving = sorted(filter(save_stacks.is_saving, stacks), key=save_stacks.is_in_collective)
        before, now = self._in_collective_since.pop(rank, None), self._clock.now()
        if not saving:
            return None
        stack, save = saving[0], PendingSave(in_background=True)
        if site := frames.site(stack, frames.describe_without_source):
            save.site.CopyFrom(decode(Frame, site))
        if save_stacks.is_in_collective(stack):
            _, since = self._in_collective_since[rank] = before if before and before[0] == stack[0] else (stack[0], now)
            if now - since >= save_stacks.STILL_S:
                save.state = PendingSave.WAITS_FOR_PEERS
        return save
