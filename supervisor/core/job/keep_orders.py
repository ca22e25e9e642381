"""What a job does for kept state while its attempt runs: it sends the coordinator's orders, and tells what follows."""

from __future__ import annotations

import math

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.keeping_pb2 import KeepOrder
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.job.keep_dir import KeepDir
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.job.publisher import Publisher
from nccl_supervisor.supervisor.core.job.silent_faults import acts_on_bad_numbers
from nccl_supervisor.supervisor.core.keeping import report
from nccl_supervisor.supervisor.core.keeping.agreement import Sources
from nccl_supervisor.supervisor.core.keeping.coordinator import Coordinator
from nccl_supervisor.supervisor.core.wording import keep_dir as keep_dir_words
from nccl_supervisor.supervisor.core.wording import keeping as words

_RANKS_REVIEWED_PER_S = 10_000
_RANKS_REVIEWED_PER_S_OF_TRAINING = 4000  # Then nobody waits for the next order.
_PUBLISH_EVERY_S = 10.0  # Steps come all the time, and each report is written to the disk.
_MAX_TROUBLES_TOLD = 20


class KeepOrders:
    """Joins the coordinator to the Lifecycle. It remembers when it last went through all ranks, and what it said."""

    def __init__(self, life: Lifecycle, keep_dir: KeepDir, publisher: Publisher) -> None:
        self._life = life
        self._keep_dir = keep_dir
        self._publisher = publisher
        self._reviewed_at = -math.inf
        self._published: object = None
        self._resumed_attempt = self._given_up_attempt = -1
        self._told: set[str] = set()

    def wake_at(self, watch: Watch) -> float:
        has_last = self._life.keeping is not None and self._life.keeping.has_last  # A stop may be waiting for it.
        return self._next_review_at(watch) if watch.observed.keeping_changed or has_last else math.inf

    def step(self, watch: Watch, now: float) -> None:
        life, ranks = self._life, watch.observed
        if life.keeping is not None and ranks.keeping_changed and now >= self._next_review_at(watch):
            ranks.keeping_changed, self._reviewed_at = False, now
            self._review(life.keeping, now)
            self._tell(life.keeping, now)
        self._keep_dir.step(now)

    def _next_review_at(self, watch: Watch) -> float:
        keeping = self._life.keeping
        is_training = keeping is not None and keeping.agreed and keeping.last_wanted_at is None
        rate = _RANKS_REVIEWED_PER_S_OF_TRAINING if is_training else _RANKS_REVIEWED_PER_S
        return self._reviewed_at + len(watch.observed.seen) / rate

    def _review(self, keeping: Coordinator, now: float) -> None:
        life, sources = self._life, self._life.sources()
        sources.has_keep_dir, sources.written = self._keep_dir.is_in_use, self._keep_dir.listing
        if not keeping.agreement.decision:
            others = (node for node in life.roster.connected if node.start is None)
            sources.badly_linked = {node.agent for node in others if life.roster.has_failed_pair_check(node)}
        if keeping.review(sources, now) and (order := keeping.order):
            for place, node in enumerate(life.roster.members):
                life.out.send([node], pb.SupervisorMessage(keep=keeping.order_for(place, sources)))
            if order.kind == KeepOrder.RESTORE:
                self._keep_dir.note_restore(order)
                is_from_memory = order.snapshot and not order.from_keep_dir
                life.state.kept_past.superseded_below = order.snapshot if is_from_memory else order.id
        if keeping.agreement.decision:
            self._free_other_nodes(sources)

    def _free_other_nodes(self, sources: Sources) -> None:
        life = self._life
        for agent in sources.nodes.keys() - set(sources.agents):
            if sources.nodes[agent].holdings:
                del sources.nodes[agent].holdings[:]
                life.out.send([life.roster.nodes[agent]], pb.SupervisorMessage(forget=pb.Forget()))

    def _tell(self, keeping: Coordinator, now: float) -> None:
        life, attempt = self._life, self._life.state.attempt
        if why := keeping.agreement.why_not_keep_dir:
            self._say_once(keep_dir_words.passed_over(why))
        if self._resumed_attempt != attempt and (resumption := report.resumption(keeping, life.state.kept_past)):
            self._resumed_attempt = attempt
            life.journal.note_resumption(resumption, attempt)
            life.out.say(words.resumed(attempt, resumption))
        # Then training does not go on, and the incident says the same.
        ends_attempt = acts_on_bad_numbers(life.spec) and any(own.not_finite.step for own in keeping.ranks.values())
        if (trouble := report.trouble(keeping, now)) and self._given_up_attempt != attempt and not ends_attempt:
            self._say_once(words.not_keeping(trouble))
            if keeping.order and keeping.order.kind == KeepOrder.STOP:  # Other ranks may yet meet the same.
                self._given_up_attempt = attempt
        on_disk = self._keep_dir.written_step, self._keep_dir.trouble
        shown = self._resumed_attempt, trouble, on_disk, keeping.kept is None, now // _PUBLISH_EVERY_S
        self._publisher.report_is_stale |= shown != self._published
        self._published = shown

    def _say_once(self, text: str) -> None:
        if text not in self._told and len(self._told) < _MAX_TROUBLES_TOLD:
            self._told.add(text)
            self._life.out.say(text)
