"""A job whose workers our agents start: its quorum, its spares, and what becomes of it when a node leaves."""

from __future__ import annotations

import signal

from nccl_supervisor.proto.text import count_text, plain, seconds_text
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.supervisor.core.diagnosis.reasons import AllNodesLost
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.job import policy
from nccl_supervisor.supervisor.core.job.job import ENDED, Job
from nccl_supervisor.supervisor.core.job.journal import change_of_members
from nccl_supervisor.supervisor.core.job.quorum import TOGETHER_S, Quorum
from nccl_supervisor.supervisor.core.job.roster import Node

_SPARE = "the job has all its nodes, so this one waits as a spare"


class LaunchedJob(Job):
    def __init__(
        self, spec: pb.JobSpec, workers: int, now: float, unix_time: float, past: Report | None = None
    ) -> None:
        super().__init__(spec, workers, now, unix_time, past)
        self._quorum = Quorum(spec, self.roster, now)

    def _welcome(self, hello: pb.Hello, attempt: int, now: float) -> None:
        super()._welcome(hello, attempt, now)
        if hello.joined and self._adopted and len(self.roster.nodes) == 1:
            self._quorum.regroup(now)

    def _take_spare(self, node: Node, ready: pb.Ready) -> None:
        if node.ready is None and self.state != Report.WAITING and len(self.roster.members) == self.spec.max_nodes:
            self._post.say(_SPARE, [node])
        super()._take_spare(node, ready)

    def _leave(self, node: Node, now: float) -> None:
        leaving, watch = node.leaving or pb.Leaving(), self._live_watch()
        if node.start is None or self.state == Report.WAITING:
            if node.hosts_supervisor or (len(self.roster.nodes) == 1 and self.state == Report.WAITING):
                self._decide(policy.parting(node), final=True)
                if watch:
                    self._order_all(pb.SupervisorMessage(stop=pb.Stop(signal=leaving.signal or signal.SIGTERM)), now)
            else:
                self._post.dismiss(node, 1)
                if leaving.reason:
                    self._post.say(f"{plain(node.name)} has left the job: {plain(leaving.reason)}")
        elif leaving.signal and watch:
            self._decide(policy.parting(node), final=False)
            self._order_all(pb.SupervisorMessage(stop=pb.Stop(signal=leaving.signal)), now)
        elif watch:
            node.blamed = True
            self._act(self.roster.parting_verdict([node]), watch, now)

    def _restart(self, now: float) -> None:
        self._restart_freely("an operator has asked for it", now)

    def _stop(self, now: float) -> None:
        self._decide(policy.stop(by="an operator"), final=True)
        if self._live_watch():
            self._order_all(pb.SupervisorMessage(stop=pb.Stop(signal=signal.SIGTERM)), now)

    def _start_or_end(self, now: float) -> None:
        overdue = now - self._state_since >= self.spec.join_timeout_s and self._quorum.count < self.spec.min_nodes
        if self._plan.state not in ENDED and overdue:
            reason = f"only {self._quorum.count_text} came in {seconds_text(self.spec.join_timeout_s)}"
            self._decide(policy.failure(reason), final=True)
        if self._plan.state in ENDED:
            self._end(now)
        elif now < self._deadline:
            return
        elif self._quorum.is_reached(now, first=self.attempt is None):
            self._choose_and_start(now)
        elif self._journal.is_news(text := self._waiting_text(), now, self._state_since):
            self._post.say(text)

    def _waiting_text(self) -> str:
        return f"waiting to start: {self._quorum.count_text} have come"

    def _choose_and_start(self, now: float) -> None:
        before, chosen = self.roster.members, self.roster.choose()
        assert chosen[0].ready is not None
        start = pb.Start(
            nodes=len(chosen),
            world_size=len(chosen) * self.roster.workers,
            store=chosen[0].ready.store,
            restarts=self._policy.restarts,
        )
        self._start(chosen, start, now)
        if text := change_of_members(self._highest_attempt, before, chosen):
            self._post.say(text)
        self._post.say(_SPARE, [node for node in self.roster.spares if not before or node in before])

    def _review_members(self, watch: Watch, now: float) -> None:
        ranks = watch.observed
        if len(ranks.lost_at) == len(self.roster.members):
            self._mind_the_spares(watch, now)
        elif (newcomers := self._quorum.newcomers(now)) and now >= self._held_until and ranks.is_steady:
            self._restart_freely(f"{count_text(newcomers, 'node')} more can join", now)

    def _mind_the_spares(self, watch: Watch, now: float) -> None:
        """Every member is lost, so no rank can tell us that it waits. Without spares there is nothing to decide."""
        lost_s, spares = now - max(*watch.observed.lost_at.values(), self._held_until), self.roster.spares
        if len(spares) >= self.spec.min_nodes and lost_s >= self.spec.node_timeout_s:
            self._act(Verdict(Incident.NODE, sorted(watch.observed.seen), AllNodesLost(lost_s)), watch, now)
        elif spares and lost_s >= max(self.spec.join_timeout_s, self.spec.node_timeout_s):
            self._post.say("every node of the job is lost, and there are too few spares to go on", spares)
            for node in spares:
                self._post.dismiss(node, 1)

    def _restart_freely(self, reason: str, now: float) -> None:
        self._post.say(f"restarting, since {reason}. This uses none of --max-restarts.")
        self._decide(self._policy.free_restart(), final=False)
        self._order_all(pb.SupervisorMessage(fence=pb.Fence()), now)

    def _finish_teardown(self, watch: Watch, now: float) -> None:
        members = [node for node in self.roster.members if node.start]
        if late := [plain(node.name) for node in members if not node.ready]:
            reason = f"{', '.join(late[:3])} did not confirm that its workers have ended"
            self._decide(policy.failure(reason), final=True)
        leavers = [node for node in members if node.leaving]
        signalled = any(node.leaving and node.leaving.signal for node in leavers)
        if signalled and len(leavers) < len(members) and now < self._state_since + TOGETHER_S:
            return
        for node in leavers:
            if node.leaving and node.leaving.unfit and not node.blamed:
                self._record(self.roster.parting_verdict([node]), Incident.NONE, watch, now)
        if leavers and not self._plan_is_final:
            self._part_with(leavers, watch, now)
        self._await_next_attempt(members, now)
        if self._plan.state not in ENDED and (backoff_s := self._policy.backoff_s()):
            self._deadline = now + backoff_s
            self._post.say(f"attempts keep failing within a minute, so the next starts in {seconds_text(backoff_s)}")

    def _part_with(self, leavers: list[Node], watch: Watch, now: float) -> None:
        """Go on without these nodes if the job can."""
        stopped = self._plan.state == Report.STOPPED
        meant_for_the_job = stopped and (len(leavers) == len(self.roster.members) or not self._policy.restart_left)
        if meant_for_the_job or not self._quorum.holds_without(leavers):
            self._decide(policy.parting(leavers[0]), final=True)
            return
        if stopped:
            self._judge(self.roster.parting_verdict(leavers), watch, now)
        for node in leavers:
            self._post.dismiss(node, 1)
