"""Watches one attempt: keeps what the nodes have seen, decides when to look closer, and comes to a verdict.

Looks cost the workers something, so a healthy attempt gets none. Otherwise they come in rounds:

- On suspicion, a light round each second, until the suspicion ends or a round yields a verdict.
- Then a round for evidence. Its verdict is the one that counts: if the job has moved meanwhile, there is none.
- After a death or an exception, a round for evidence at once. Last words that are still to come may change the
  cause, so an unproved verdict waits for them a little.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field

from nccl_supervisor.proto.text import seconds_text
from nccl_supervisor.proto.v1.observation_pb2 import Heartbeat, Look, RankObservation
from nccl_supervisor.proto.v1.supervisor_pb2 import LookRequest, Observations
from nccl_supervisor.supervisor.core.diagnosis import Diagnosis, diagnose
from nccl_supervisor.supervisor.core.limits import Limits
from nccl_supervisor.supervisor.core.snapshot import RankView, Snapshot, asked_status
from nccl_supervisor.supervisor.core.straggler import StragglerWatch
from nccl_supervisor.supervisor.core.verdict import Countdown, Verdict

LOOK_EVERY_S = 1.0
LAST_WORDS_S = 1.0
LOG_WAITS_AFTER_S = 10.0
_ROUND_S = 1.5  # Longer than an agent takes to give up on its workers.
_EXIT_HOOKS_S = 2.0
_SOONEST_LOOK_S = 0.1
_STRAGGLER_EVERY_S = 0.25


@dataclass
class Step:
    look: LookRequest | None = None
    verdict: Verdict | None = None  # To act on.
    straggler: Verdict | None = None
    notices: list[str] = field(default_factory=list)


@dataclass
class _Round:
    request: LookRequest
    started_at: float
    unanswered: set[str]


class Watch:
    def __init__(self, owners: Mapping[int, str], node_names: Mapping[int, str], limits: Limits) -> None:
        """`owners` and `node_names` give each rank's agent and machine."""
        self.seen = {rank: RankObservation(rank=rank) for rank in owners}
        self.looks: dict[int, Look] = {}  # The latest of each rank, however old.
        self.running = set(owners)
        self.node_names = node_names
        self.changed = False  # In a way that the report shows. The reader resets it.
        self._owners = owners
        self._limits = limits
        self._serials: dict[int, int] = {}
        self._look_serials: dict[int, int] = {}
        self._ended_at: dict[int, float] = {}
        self._excused_at: dict[int, float] = {}
        self._suspects: set[int] = set()
        self._ending: set[int] = set()
        self._failed_at: float | None = None
        self._asked_for_last_looks = False
        self._round: _Round | None = None  # The one under way.
        self._last_round: _Round | None = None
        self._diagnosis: Diagnosis | None = None
        self._news = False
        self._wanted: LookRequest | None = None
        self._next_look_at = 0.0
        self._logged: set[Hashable] = set()
        self._stragglers = StragglerWatch()
        self._next_straggler_at = 0.0

    @property
    def has_failed(self) -> bool:
        return self._failed_at is not None

    @property
    def look_pending(self) -> bool:
        return self._wanted is not None or self._round is not None

    def diagnosis(self, now: float) -> Diagnosis | None:
        """The latest, unless it is too old to show."""
        recent = self._last_round is not None and now - self._last_round.started_at < LOOK_EVERY_S + _ROUND_S
        return self._diagnosis if recent else None

    def wake_at(self) -> float:
        if self._round:
            return self._round.started_at + _ROUND_S
        if self._failed_at is not None:
            return self._failed_at + LAST_WORDS_S
        return self._next_look_at if self._suspects or self._wanted else math.inf

    def observe(self, agent: str, observations: Observations, now: float) -> None:
        for seen in observations.ranks:
            if self._owners.get(seen.rank) == agent:
                if seen.HasField("look") and observations.serial > self._look_serials.get(seen.rank, -1):
                    self._look_serials[seen.rank], self.looks[seen.rank] = observations.serial, seen.look
                if observations.serial > self._serials.get(seen.rank, -1):
                    self._serials[seen.rank] = observations.serial
                    self._take(seen, now)
        if self._round and observations.look_id == self._round.request.id:
            self._round.unanswered.discard(agent)

    def want_look(self, now: float, *, deep: bool) -> None:
        """A user is asking. However many do, the workers get one look a second."""
        last = self._round or self._last_round
        if last is None or now - last.started_at >= LOOK_EVERY_S or (deep and not last.request.deep):
            self._wanted = LookRequest(deep=deep or (self._wanted is not None and self._wanted.deep))

    def step(self, now: float) -> Step:
        step = Step()
        if self._failed_at is not None:
            self._step_after_failure(step, now, self._failed_at)
            return step
        if self._round and (not self._round.unanswered or now >= self._round.started_at + _ROUND_S):
            self._conclude(step, now, self._round)
        if self._round is None and not step.verdict and now >= self._next_look_at:
            if self._wanted or self._is_suspicious():
                self._begin_round(step, now, deep=self._wanted is not None and self._wanted.deep)
            else:
                self._next_look_at = now + _SOONEST_LOOK_S
        if now >= self._next_straggler_at:
            self._next_straggler_at = now + _STRAGGLER_EVERY_S
            self._excuse_if_suspended(now)
            step.straggler = self._stragglers.add([seen.heartbeat for seen in self.seen.values()], self.node_names)
        return step

    def snapshot(self, now: float) -> Snapshot:
        round_id = self._last_round.request.id if self._last_round else None
        views = {}
        for rank, seen in self.seen.items():
            look = self.looks.get(rank)
            last_words = look is not None and (look.HasField("ending") or look.HasField("error"))
            if not (last_words or (look is not None and look.id == round_id and rank in self.running)):
                look = None
            timed_s = now - self._excused_at.get(rank, -math.inf)
            views[rank] = RankView(rank, self.node_names[rank], seen, look, self._ended_at.get(rank), timed_s)
        return Snapshot(views, failed=self.has_failed)

    def _take(self, seen: RankObservation, now: float) -> None:
        rank, before = seen.rank, self.seen[seen.rank]
        self.seen[rank], self._news = seen, True
        if before.pid and seen.pid != before.pid and rank in self._ended_at:  # A wrapper has started its next Python.
            del self._ended_at[rank]
            self.looks[rank] = seen.look
        self.changed |= _shown(seen) != _shown(before)
        debugging = seen.look.doing == Look.DEBUGGING
        if seen.paused or seen.traced or debugging:
            self._excused_at[rank] = now
        if seen.HasField("ended_s"):
            self._ended_at.setdefault(rank, now - seen.ended_s)
        if seen.HasField("exit"):
            self.running.discard(rank)
        _keep(self._suspects, rank, seen.heartbeat.seems_waiting and not seen.silent and rank in self.running)
        _keep(
            self._ending,
            rank,
            seen.heartbeat.phase == Heartbeat.ENDED
            and seen.ended_s >= 1
            and not seen.python_gone
            and rank in self.running,
        )
        # A post-mortem debugger keeps its rank until the user quits.
        raised = seen.look.HasField("error") and not debugging
        # After sys.exit(1) the atexit hooks get a moment, since they may be flushing logs.
        lingers = seen.ended_s >= _EXIT_HOOKS_S and asked_status(seen, self.looks.get(rank, seen.look))
        if self._failed_at is None and (raised or lingers or seen.exit.status or seen.heartbeat.watchdog_error):
            self._failed_at, self._round, self._last_round = now, None, self._round or self._last_round

    def _is_suspicious(self) -> bool:
        if self._suspects or (self._ending and self._ending == self.running):
            return True
        still = (self.seen[rank].heartbeat.still_s >= 1 or self.seen[rank].silent for rank in self.running)
        return self._limits.stall_timeout_s is not None and bool(self.running) and all(still)

    def _excuse_if_suspended(self, now: float) -> None:
        if all(self.seen[rank].stopped for rank in self.running):
            self._excused_at.update(dict.fromkeys(self.running, now))

    def _begin_round(self, step: Step, now: float, *, deep: bool, evidence: bool = False) -> None:
        last_id = self._last_round.request.id if self._last_round else 0
        step.look = LookRequest(id=last_id + 1, deep=deep, evidence=evidence, locate=evidence and not self.has_failed)
        self._round = _Round(step.look, now, set(self._owners.values()))
        self._wanted = None

    def _conclude(self, step: Step, now: float, done: _Round) -> None:
        self._round, self._last_round = None, done
        self._excuse_if_suspended(now)
        self._diagnosis = diagnose(self.snapshot(now), self._limits)
        countdowns = self._diagnosis.countdowns
        # The round that should find a timeout run out comes when it does, not at the next full second.
        soonest_s = min((countdown.left_s for countdown in countdowns), default=math.inf)
        self._next_look_at = done.started_at + max(min(LOOK_EVERY_S, soonest_s + _SOONEST_LOOK_S), _SOONEST_LOOK_S)
        if self._diagnosis.verdict is None:
            for countdown in countdowns:
                if countdown.waited_s >= LOG_WAITS_AFTER_S and countdown.key not in self._logged:
                    self._logged.add(countdown.key)
                    step.notices.append(countdown_text(countdown))
        elif done.request.evidence:
            step.verdict = self._diagnosis.verdict
        else:
            self._begin_round(step, now, deep=True, evidence=True)

    def _step_after_failure(self, step: Step, now: float, failed_at: float) -> None:
        if not self._asked_for_last_looks:
            self._asked_for_last_looks = True
            self._begin_round(step, now, deep=True, evidence=True)
            return
        if self._round:
            if self._round.unanswered and now < self._round.started_at + _ROUND_S:
                return
            self._round, self._last_round, self._news = None, self._round, True
        out_of_time = now >= failed_at + LAST_WORDS_S
        if self._news or out_of_time:
            self._news = False
            self._diagnosis = diagnose(self.snapshot(now), self._limits)
            verdict = self._diagnosis.verdict
            if verdict and (verdict.proved or out_of_time):
                step.verdict = verdict


def countdown_text(countdown: Countdown) -> str:
    when = (
        "no timeout is running"
        if math.isinf(countdown.left_s)
        else f"acting in {seconds_text(max(countdown.left_s, 0))}"
    )
    return f"{countdown.text} ({when})"


def _shown(seen: RankObservation) -> object:
    return (
        seen.pid,
        seen.HasField("heartbeat"),
        seen.heartbeat.phase,
        seen.heartbeat.error_handling,
        seen.heartbeat.collectives > 0,
        seen.HasField("exit"),
    )


def _keep(ranks: set[int], rank: int, member: bool) -> None:
    if member:
        ranks.add(rank)
    else:
        ranks.discard(rank)
