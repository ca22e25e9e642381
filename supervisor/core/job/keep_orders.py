"""What a job does for kept state while its attempt runs: it sends the coordinator's orders, and tells what follows."""

from __future__ import annotations

import math

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.job.publisher import Publisher
from nccl_supervisor.supervisor.core.keeping import report
from nccl_supervisor.supervisor.core.keeping.coordinator import Coordinator
from nccl_supervisor.supervisor.core.wording import keeping as words

_RANKS_REVIEWED_PER_S = 10_000
_PUBLISH_EVERY_S = 10.0  # Steps come all the time, and each report is written to the disk.
_MAX_TROUBLES_TOLD = 20


class KeepOrders:
    """Joins the coordinator to the Lifecycle. It remembers when it may next go through all ranks, and what it said."""

    def __init__(self, life: Lifecycle, publisher: Publisher) -> None:
        self._life = life
        self._publisher = publisher
        self._next_review_at = 0.0
        self._published: object = None
        self._resumed_attempt = -1
        self._told: set[str] = set()

    def wake_at(self, watch: Watch) -> float:
        return self._next_review_at if watch.observed.keeping_changed else math.inf

    def step(self, watch: Watch, now: float) -> None:
        life, ranks = self._life, watch.observed
        if life.keeping is None or not ranks.keeping_changed or now < self._next_review_at:
            return
        ranks.keeping_changed, self._next_review_at = False, now + len(ranks.seen) / _RANKS_REVIEWED_PER_S
        if order := life.keeping.review(life.state.kept_past.banned_up_to, now):
            life.out.send(life.roster.members, pb.SupervisorMessage(keep=order))
        self._tell(life.keeping, now)

    def _tell(self, keeping: Coordinator, now: float) -> None:
        life, attempt = self._life, self._life.state.attempt
        if self._resumed_attempt != attempt and (resumption := report.resumption(keeping, life.state.kept_past)):
            self._resumed_attempt = attempt
            life.journal.note_resumption(resumption, attempt)
            life.out.say(words.resumed(attempt, resumption))
        trouble = report.trouble(keeping, now)
        if trouble and trouble not in self._told and len(self._told) < _MAX_TROUBLES_TOLD:
            self._told.add(trouble)
            life.out.say(words.not_keeping(trouble))
        shown = self._resumed_attempt, trouble, keeping.kept is None, now // _PUBLISH_EVERY_S
        self._publisher.report_is_stale |= shown != self._published
        self._published = shown
