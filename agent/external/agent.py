"""What the companion and the sidecar share: workers come from another launcher, and outlive us unless fenced."""

from __future__ import annotations

import asyncio
import math
import os
from pathlib import Path

from nccl_supervisor.agent.core.events import BecameReady
from nccl_supervisor.agent.external import log_finding
from nccl_supervisor.agent.external.arrivals import Arrival, Arrivals, offer_of
from nccl_supervisor.agent.probes.health import GpuHealth
from nccl_supervisor.agent.runtime.agent import Agent, Surroundings
from nccl_supervisor.agent.runtime.attempt import Attempt
from nccl_supervisor.agent.system import background, log_reading
from nccl_supervisor.agent.workers.rank import Rank
from nccl_supervisor.proto.text import ranks_text
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report

_SCATTERED_S = 10.0


class ExternalAgent(Agent):
    """Also holds the workers that have attached: those of the attempt, and those that are offered for the next."""

    def __init__(self, socket: Path, hello: pb.Hello, surroundings: Surroundings) -> None:
        super().__init__(hello, surroundings)
        self._arrivals = Arrivals(socket, self._make_rank, self._note_arrivals, self._console)
        self._offer_due = False
        self._health = GpuHealth(os.environ)
        self._own_files = log_reading.own_files()

    def _take_job(self, hello: pb.Hello) -> None:
        super()._take_job(hello)
        self._members: list[Arrival] = []
        self._offered: list[Arrival] = []
        self._ready: pb.Ready | None = pb.Ready()  # Between attempts.
        self._consecutive_at = self._clock.now()
        self._handle(BecameReady(self._ready))

    def _tick(self, now: float) -> None:
        self._offer()

    def _note_news(self, rank: Rank) -> None:
        super()._note_news(rank)
        self._note_arrivals()

    def _note_arrivals(self) -> None:
        if self._ready is not None and not self._offer_due:
            self._offer_due = True
            asyncio.get_running_loop().call_soon(self._offer)

    def _offer(self) -> None:
        self._offer_due, now = False, self._clock.now()
        if self._ready is not None and self._update_offer(self._ready, now):
            self._handle(BecameReady(self._ready))

    def _update_offer(self, ready: pb.Ready, now: float) -> bool:
        """Whether it has changed."""
        candidates = self._arrivals.candidates()
        offer = offer_of(candidates) or pb.Offer()
        if offer.workers:
            self._offered = candidates
            self._complete_offer(offer)
        if offer.workers or not candidates:
            self._consecutive_at = now
        elif now - self._consecutive_at >= _SCATTERED_S:
            ranks = ranks_text(arrival.rank.number for arrival in candidates)
            self._console.say_once(f"not watching {ranks}: a node's ranks must be consecutive")
        changed = offer != ready.offer
        ready.offer.CopyFrom(offer)
        return changed

    def _complete_offer(self, offer: pb.Offer) -> None:
        """With what the workers do not know."""

    def _begin_attempt(self, attempt: Attempt) -> None:
        self._seat(self._offered, attempt)
        super()._begin_attempt(attempt)

    def _seat(self, members: list[Arrival], attempt: Attempt) -> None:
        self._members, self._offered, self._ready = members, [], None
        for member in members:
            member.taken, attempt.ranks[member.rank.number] = True, member.rank
        self._admit_to_keeping(attempt)
        self._recorder.run(self._record_seat(attempt))

    async def _record_seat(self, attempt: Attempt) -> None:
        pids = [rank.tree.pid if rank.tree.visible else 0 for _, rank in sorted(attempt.ranks.items())]
        logs = await background.in_thread(lambda: log_finding.patterns(attempt.number, pids, self._own_files))
        self._recorder.note_seat(attempt.number, attempt.start.first_rank, len(pids), logs)
        await self._record_health()

    async def _record_health(self) -> None:
        """Only for the record. Whether the node trains is the other launcher's to say."""
        self._recorder.note_health(await self._health.check())

    def _free_members(self) -> None:
        """Those that live on are offered again."""
        for member in self._members:
            member.taken = member.tree.gone

    async def _start(self, attempt: Attempt) -> None:
        self._observe(whole=True)

    async def _fence(self, attempt: Attempt) -> None:
        plan = self._state.hello.plan
        culprit_is_here = not attempt.ranks.keys().isdisjoint(plan.blamed)
        for member in self._members:
            member.tree.exits_with_0 = plan.state == Report.SUCCEEDED
            member.tree.ends_last = culprit_is_here and member.rank.number not in plan.blamed
        self._recorder.run(self._record_health())
        await super()._fence(attempt)

    async def _tear_down(self, order: pb.Teardown, attempt: Attempt, gave_up: str = "") -> None:
        if order.leave_running:
            self._free_members()
            attempt.ranks.clear()
        await super()._tear_down(order, attempt, gave_up)

    async def _stop(self, number: int, attempt: Attempt) -> None:
        """A launcher is stopping its workers. Ours may not know yet, and then they would wait for the others."""

        def ended() -> bool:
            return all(rank.exit for rank in self._ranks)

        await self._clock.until(ended, self._job.shutdown_timeout_s)
        if any(rank.tree.signalled and rank.exit is None for rank in self._ranks):
            await self._clock.until(ended, math.inf)  # How long they may save is their launcher's to say.
        await self._tear_down(pb.Teardown(), attempt)

    async def _get_ready(self, ready: pb.Ready, survivors: list[int]) -> None:
        if survivors:
            self._console.say(f"could not end {ranks_text(survivors)}, which is left to the launcher")
        self._update_offer(ready, self._clock.now())
        self._ready = ready
