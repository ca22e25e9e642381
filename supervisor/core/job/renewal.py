"""`--renew-after`: a job that has trained for that long in one attempt gets back the restarts that it has used."""

from __future__ import annotations

import math

from nccl_supervisor.proto.v1.observation_pb2 import Heartbeat, RankObservation
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.job import budget
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.wording import budget as words

_CHECK_EVERY_S = 0.5  # A check takes every rank.


class Renewal:
    """It remembers only when it next looks."""

    def __init__(self, life: Lifecycle) -> None:
        self._life = life
        self._next_check_at = 0.0

    def step(self, now: float) -> None:
        if now >= self._next_check_at:
            self._next_check_at, life = now + _CHECK_EVERY_S, self._life
            if self.left_s(now) == 0:
                life.change_budget(renewed=life.state.restarts)
                life.out.say(words.renewed(life.spec, budget.left(life.state, life.spec)))

    def left_s(self, now: float) -> float | None:
        """How much more health it takes. None unless an attempt runs, and there is something to give back."""
        life, watch = self._life, self._life.live_watch
        if not (watch and life.spec.HasField("renew_after_s") and life.state.restarts > life.state.budget.renewed):
            return None
        return max(life.spec.renew_after_s - self._healthy_s(watch, now), 0.0)

    def _healthy_s(self, watch: Watch, now: float) -> float:
        """Neither a slow start nor a hang counts. Otherwise a job that never trains could restart for ever."""
        timeline, ranks = self._life.journal.timeline, watch.observed
        if ranks.failed or ranks.lost_at or not ranks.running:
            return 0.0
        running = [ranks.seen[rank] for rank in ranks.running]
        if (trained_s := timeline.trained_s(now)) is not None:
            return max(trained_s - min(map(_still_s, running)), 0.0)
        is_timed = ranks.waiting or ((diagnosis := watch.diagnosis(now)) and diagnosis.countdowns)
        has_nothing_to_count = len(ranks.seen) == 1 or all(map(_has_no_group_that_we_read, running))
        if has_nothing_to_count and not (timeline.has_ever_trained or is_timed):
            return timeline.attempt_age_s(now)
        return 0.0


def _still_s(seen: RankObservation) -> float:
    """Since its last collective or step. A rank that holds the GIL sends no heartbeat to tell."""
    heard_s = math.inf if seen.silent else seen.heartbeat.still_s
    return min(heard_s, seen.keeping.since_commit_s if seen.keeping.HasField("first_step") else math.inf)


def _has_no_group_that_we_read(seen: RankObservation) -> bool:
    return seen.heartbeat.phase == Heartbeat.STARTING or bool(seen.blind_spots)
