"""Watches one attempt: decides when to look closer, and comes to a verdict.

Looks cost the workers something, so a healthy attempt gets none. Otherwise they come in rounds:

- On suspicion, a light round each second, until the suspicion ends or a round yields a verdict.
- Then a round for evidence. Its verdict is the one that counts: if the job has moved meanwhile, there is none.
- After a death or an exception, a round for evidence at once. Last words that are still to come may change the
  cause, so an unproved verdict waits for them a little.
- A verdict that NCCL's RAS service matters to waits for its answer, and is then found again.
- Now and then a light round is made a deep one, to learn the line of a silent rank: see `stack_dumps`.
- While no group moves and nobody waits, a few light rounds now and then: see `stall_probes`.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, field

from nccl_supervisor.proto.timeouts import BROKEN_STREAM_SHOWS_S, LAST_WORDS_S, LOOK_EVERY_S, ROUND_OF_LOOKS_S
from nccl_supervisor.proto.v1.observation_pb2 import Heartbeat, RasAnswer
from nccl_supervisor.proto.v1.supervisor_pb2 import LookRequest, Observations
from nccl_supervisor.supervisor.core.diagnosis import ras
from nccl_supervisor.supervisor.core.diagnosis.diagnose import Diagnosis, diagnose
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.diagnosis.ras import RasQuestions
from nccl_supervisor.supervisor.core.diagnosis.sampling import Sampler
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.diagnosis.stack_dumps import StackDumps
from nccl_supervisor.supervisor.core.diagnosis.stall_probes import StallProbes
from nccl_supervisor.supervisor.core.diagnosis.straggler import StragglerWatch
from nccl_supervisor.supervisor.core.diagnosis.verdict import Notice, Verdict
from nccl_supervisor.supervisor.core.job.timeline import Onset

LOG_WAITS_AFTER_S = 10.0
_ROUND_PER_NODE_S = 0.002
_SOONEST_LOOK_S = 0.1
_MARGIN_S = 0.02
# After a failure, a node that is quiet may hold the cause. It gets this long to reconnect.
_RECONNECT_S = 2.0


@dataclass
class Round:
    """One request for a look, and the nodes that it went to."""

    request: LookRequest
    places: frozenset[int]
    started_at: float
    unanswered: set[int]

    @property
    def deadline(self) -> float:
        return self.started_at + ROUND_OF_LOOKS_S + _ROUND_PER_NODE_S * len(self.places)


@dataclass
class Step:
    """What the job is to do after one call of `Watch.step`."""

    round: Round | None = None  # To begin.
    ask_ras: int | None = None  # The place of the node to ask.
    verdict: Verdict | None = None  # To act on.
    straggler: Verdict | None = None
    noted: list[Verdict] = field(default_factory=list)  # To report, at every round for as long as they hold.
    notices: list[Notice] = field(default_factory=list)


class Watch:
    """What is known of one attempt's ranks, the round of looks under way, and the latest diagnosis."""

    def __init__(self, observed: ObservedRanks, limits: Limits, first_look_id: int) -> None:
        self.observed = observed
        self.limits = limits
        self._sampler = Sampler(observed.layout)
        self._next_look_id = first_look_id
        self._failed_at: float | None = None
        self._round: Round | None = None  # The one under way.
        self._last_round: Round | None = None
        self._diagnosis: Diagnosis | None = None
        self._diagnosed_at = -math.inf
        self._heard_more = False
        self._wanted: LookRequest | None = None
        self._next_look_at = 0.0
        self._verdict_due_at = math.inf  # A round from then on goes straight for evidence.
        self._logged: set[Hashable] = set()
        self._stragglers = StragglerWatch()
        self._dumps = StackDumps()
        self._probes = StallProbes(limits)
        self._ras = RasQuestions()
        self._verdict_awaits_ras = False
        self._next_scan_at = 0.0
        # Work that takes every rank is done less often in a large job.
        self._scan_every_s = max(0.25, len(observed.seen) / 4000)

    @property
    def look_pending(self) -> bool:
        return self._wanted is not None or self._round is not None

    def diagnosis(self, now: float) -> Diagnosis | None:
        """The latest, unless it is too old to show."""
        recent = self._last_round is not None and now < self._last_round.deadline + LOOK_EVERY_S
        return self._diagnosis if recent else None

    def snapshot(self, now: float) -> Snapshot:
        if self._diagnosis and now == self._diagnosed_at:
            return self._diagnosis.snapshot
        return self.observed.snapshot(
            self._last_round.request.id if self._last_round else None, now, self._ras.view(now)
        )

    def onset(self, now: float) -> Onset:
        """Of the fault that is about to be acted on."""
        views = self.snapshot(now).ranks
        last = self._last_round
        detected_at = last.started_at if last and last.request.evidence else now
        signs = [now - view.lost_s for view in views.values() if view.lost_s is not None]
        signs += [view.ended_at for view in views.values() if view.ended_at is not None and (view.status or view.error)]
        signs += [detected_at - look.parked_s for rank in self.observed.waiting if (look := views[rank].look)]
        if not signs:  # A stall, or a teardown.
            signs = [now - min((views[rank].seen.heartbeat.still_s for rank in self.observed.running), default=0.0)]
        return Onset(min(detected_at, *signs), detected_at)

    def wake_at(self) -> float:
        if self._verdict_awaits_ras:
            return self._ras.deadline
        if self._round:
            return self._round.deadline
        if self._failed_at is not None:
            return max(self._failed_at + LAST_WORDS_S, self._next_look_at)
        return self._next_look_at if self.observed.waiting or self._wanted else math.inf

    def observe(self, place: int, observations: Observations, now: float) -> None:
        self.observed.observe(place, observations, now)
        self._heard_more = True
        latest = self._round or self._last_round
        if latest and observations.look_id == latest.request.id:
            latest.unanswered.discard(place)

    def hear_ras(self, answer: RasAnswer, now: float) -> None:
        self._ras.hear(answer, now)
        self._heard_more = True

    def lose(self, place: int, now: float) -> None:
        self.observed.lose(place, now)
        if latest := self._round or self._last_round:
            latest.unanswered.discard(place)

    def regain(self, place: int, name: str) -> None:
        if place in self.observed.lost_at:
            self._failed_at = None  # If a failure is being explained, ask again: this node may hold the cause.
        self.observed.regain(place, name)

    def want_look(self, now: float, *, deep: bool) -> None:
        """A user is asking. However many do, the workers get one look a second."""
        if not deep and self.observed.is_large_and_moving:
            return
        last = self._round or self._last_round
        if last is None or now - last.started_at >= LOOK_EVERY_S or (deep and not last.request.deep):
            self._wanted = LookRequest(deep=deep or (self._wanted is not None and self._wanted.deep))

    def step(self, now: float) -> Step:
        step = Step()
        if self._verdict_awaits_ras and now < self._ras.deadline:
            return step
        if self.observed.failed:
            self._step_after_failure(step, now)
            return step
        if self._verdict_awaits_ras and self._last_round:
            self._conclude(step, now, self._last_round)
            self._verdict_awaits_ras = False
        elif self._round and (not self._round.unanswered or now >= self._round.deadline):
            self._conclude(step, now, self._round)
        if self._round is None and not step.verdict and not self._verdict_awaits_ras and now >= self._next_look_at:
            if (
                self._wanted
                or self.observed.waiting
                or self._needs_every_rank()
                or self._probes.is_due(self.observed, now)
            ):
                overdue = now >= self._verdict_due_at
                self._begin_round(step, now, deep=overdue or bool(self._wanted and self._wanted.deep), evidence=overdue)
            else:
                self._next_look_at, self._verdict_due_at = now + _SOONEST_LOOK_S, math.inf
        if now >= self._next_scan_at:
            self._next_scan_at = now + self._scan_every_s
            self.observed.reset_timeouts_if_suspended(now)
            if self.observed.slowed_by_standbys:
                self._stragglers.forget()
            else:
                heartbeats = [seen.heartbeat for seen in self.observed.seen.values()]
                step.straggler = self._stragglers.add(heartbeats)
        return step

    def _needs_every_rank(self) -> bool:
        """Nobody waits, yet the attempt may be stuck in a teardown or a stall. Those are judged on every rank."""
        ranks = self.observed
        if ranks.waiting or ranks.failed:
            return False
        if ranks.running and all(rank in ranks.ending or ranks.seen[rank].silent for rank in ranks.running):
            past_training = (seen.heartbeat.phase > Heartbeat.TRAINING for seen in ranks.seen.values())
            if len(ranks.running) < len(ranks.seen) or any(past_training):
                return True
        if ranks.lost_at and len(ranks.running) < len(ranks.seen) and all(map(ranks.is_lost, ranks.running)):
            return True
        still = (ranks.seen[rank].heartbeat.still_s >= 1 or ranks.seen[rank].silent for rank in ranks.running)
        return self.limits.stall_timeout_s is not None and bool(ranks.running) and all(still)

    def _begin_round(self, step: Step, now: float, *, deep: bool, evidence: bool = False) -> None:
        ranks = self.observed
        places = self._sampler.choose(ranks.waiting, ranks.running, now, failed=ranks.failed)
        if self._needs_every_rank() or (self._probes.found_blocked and not ranks.waiting and not ranks.failed):
            places = set(range(ranks.layout.nodes))
        places -= ranks.lost_at.keys()
        looked_at = (
            ranks.seen[rank] for place in places for rank in ranks.layout.ranks_of(place) if rank in ranks.running
        )
        if deep := deep or self._dumps.is_due(looked_at, now):
            self._dumps.note_deep_look(now)
        locate = evidence and (not ranks.failed or bool(ranks.raised))  # An exception may come of a mismatch.
        request = LookRequest(id=self._next_look_id, deep=deep, evidence=evidence, locate=locate)
        step.round = self._round = Round(request, frozenset(places), now, places)
        self._next_look_id, self._wanted = self._next_look_id + 1, None

    def _conclude(self, step: Step, now: float, done: Round) -> None:
        self._round, self._last_round = None, done
        self.observed.reset_timeouts_if_suspended(now)
        diagnosis = self._diagnose(now)
        self._sampler.learn(diagnosis, now)
        self._dumps.learn(diagnosis, now)
        self._probes.learn(diagnosis, now)
        if diagnosis.awaited_rank_works:
            self.observed.awaited_worked_at = now
        countdowns = diagnosis.countdowns
        # The round that should find a timeout run out comes when it does, not at the next full second.
        soonest_s = min((countdown.left_s for countdown in countdowns), default=math.inf)
        self._verdict_due_at = done.started_at + soonest_s if 0 < soonest_s < LOOK_EVERY_S else math.inf
        self._next_look_at = done.started_at + max(min(LOOK_EVERY_S, soonest_s + _MARGIN_S), _SOONEST_LOOK_S)
        if diagnosis.verdict is None:
            for countdown in countdowns:
                key = countdown.key, countdown.time_left.is_running  # After a hold, the log owes the time left.
                if countdown.noted:
                    step.noted.append(countdown.noted)
                elif countdown.waited_s >= LOG_WAITS_AFTER_S and key not in self._logged:
                    self._logged.add(key)
                    step.notices.append(countdown)
            if trouble := self._ras.new_trouble():
                step.notices.append(trouble)
            if self._ras.is_due(diagnosis, now):
                self._ask_ras(step, diagnosis, now)
        elif done.request.evidence:
            self._give_verdict(step, diagnosis, now)
        else:
            self._begin_round(step, now, deep=True, evidence=True)

    def _give_verdict(self, step: Step, diagnosis: Diagnosis, now: float) -> None:
        assert diagnosis.verdict is not None
        if not self._verdict_awaits_ras and ras.is_needed(diagnosis) and self._ask_ras(step, diagnosis, now):
            self._verdict_awaits_ras = True
        else:
            step.verdict = ras.checked_verdict(diagnosis) if self._verdict_awaits_ras else diagnosis.verdict

    def _ask_ras(self, step: Step, diagnosis: Diagnosis, now: float) -> bool:
        rank = self._ras.ask(diagnosis, now)
        step.ask_ras = None if rank is None else self.observed.layout.places[rank]
        return rank is not None

    def _diagnose(self, now: float) -> Diagnosis:
        self._diagnosis = None
        self._diagnosis, self._diagnosed_at = diagnose(self.snapshot(now), self.limits), now
        return self._diagnosis

    def _step_after_failure(self, step: Step, now: float) -> None:
        if self._failed_at is None:
            self._failed_at, self._next_look_at = now, now
            self._begin_round(step, now, deep=True, evidence=True)
            return
        if self._round:
            if self._round.unanswered and now < self._round.deadline:
                return
            self._round, self._last_round, self._heard_more = None, self._round, True
        out_of_time = now >= self._last_words_due(self._failed_at)
        if (self._heard_more and now >= self._next_look_at) or out_of_time:
            # In a large job last words pour in, and each diagnosis takes every rank.
            self._heard_more, self._next_look_at = False, now + len(self.observed.seen) / 50_000
            diagnosis = self._diagnose(now)
            if diagnosis.verdict and (diagnosis.verdict.proved or out_of_time):
                self._give_verdict(step, diagnosis, now)

    def _last_words_due(self, failed_at: float) -> float:
        if self._last_round and self._last_round.unanswered:
            return failed_at + BROKEN_STREAM_SHOWS_S
        return max([failed_at + LAST_WORDS_S, *(at + _RECONNECT_S for at in self.observed.lost_at.values())])
