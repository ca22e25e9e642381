"""A job whose workers another launcher starts, and restarts.

Agents offer the workers that have attached to them, and an attempt begins when the offers add up to a world. The end
of an attempt decides nothing, since the launcher may start another. The job ends when its launchers have.
"""

from __future__ import annotations

import math
import signal
from collections import defaultdict
from collections.abc import Iterable

from nccl_supervisor.proto.text import plain, ranks_text
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.observation_pb2 import Call
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.core.diagnosis.snapshot import DEFAULT_GROUP, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.watch import Watch
from nccl_supervisor.supervisor.core.events import RefusedError
from nccl_supervisor.supervisor.core.job import policy
from nccl_supervisor.supervisor.core.job.job import Job
from nccl_supervisor.supervisor.core.job.quorum import TOGETHER_S
from nccl_supervisor.supervisor.core.job.roster import Node
from nccl_supervisor.supervisor.core.layout import MAX_RANKS

_MENTION_AFTER_S = 10.0
_HOW_TO_MEET = "Every node needs an agent, with the same --supervisor and --job."


class ExternalJob(Job):
    _signalled_at = _offered_at = _left_at = math.inf

    def _leave(self, node: Node, now: float) -> None:
        self._left_at = now

    def _restart(self, now: float) -> None:
        if not self._policy.restart_left:
            raise RefusedError(f"the launcher of job {self.spec.name} has no restart left, so this would end the job")
        self._post.say("ending the workers, since an operator has asked for a restart. Their launcher counts it.")
        self._decide(self._policy.free_restart(), final=False)
        self._order_all(pb.SupervisorMessage(fence=pb.Fence()), now)

    def _stop(self, now: float) -> None:
        if any(node.sidecar for node in self.roster.nodes.values()):
            raise RefusedError(f"a sidecar cannot stop job {self.spec.name}. Stop its launcher, or delete its pods.")
        self._decide(policy.stop(by="an operator"), final=True)
        self._post.send(self.roster.connected, pb.SupervisorMessage(stop=pb.Stop(signal=signal.SIGTERM)))

    def _start_or_end(self, now: float) -> None:
        nodes = self.roster.connected
        leavers = [node for node in nodes if node.leaving]
        if leavers and len(leavers) == len(nodes):
            self._decide(self._ending([node.leaving for node in leavers if node.leaving]), final=True)
            self._end(now)
        elif chosen := _world(nodes):
            offers = [node.ready.offer for node in chosen if node.ready]
            start = pb.Start(
                nodes=len(chosen),
                node_sizes=[offer.workers for offer in offers],
                world_size=offers[0].world_size,
                store=pb.Address(port=offers[0].store_port),
                restarts=max(offer.restarts for offer in offers),
                max_restarts=max(offer.max_restarts for offer in offers),
            )
            self._start(chosen, start, now)
        else:
            self._dismiss(leavers, now)
            self._offered_at = min(self._offered_at, now) if _offers(nodes) else math.inf
            if self._journal.is_news(text := self._waiting_text(), now, self._offered_at + _MENTION_AFTER_S):
                self._post.say(f"{text}. {_HOW_TO_MEET}")

    def _waiting_text(self) -> str:
        offers = [offer for _, offer in _offers(self.roster.connected)]
        if not offers:
            return "waiting for the launcher to start workers"
        return f"not watching yet: {sum(offer.workers for offer in offers)} of {offers[0].world_size} ranks have come"

    def _begin_attempt(self, attempt: int, start: pb.Start, now: float) -> None:
        self.spec.max_restarts, self._policy.restarts = start.max_restarts, start.restarts
        self._signalled_at = self._offered_at = math.inf
        super()._begin_attempt(attempt, start, now)

    def _supervise(self, watch: Watch, now: float) -> None:
        """A launcher that stops its workers, for a signal or for a new node, is no fault."""
        ranks = watch.observed
        if ranks.signalled and ranks.failed <= ranks.signalled:
            self._signalled_at = min(self._signalled_at, now)
            if ranks.signalled - ranks.running:
                self._post.say(f"attempt {self.attempt}: the launcher is stopping {ranks_text(ranks.signalled)}")
                self._decide(pb.Plan(state=Report.STOPPED, text="was stopped by its launcher"), final=False)
                self._order_all(pb.SupervisorMessage(stop=pb.Stop()), now)
            if self.state == Report.STOPPING or now < self._signalled_at + self.spec.shutdown_timeout_s:
                return
        super()._supervise(watch, now)

    def _act(self, verdict: Verdict, watch: Watch, now: float) -> None:
        if _has_moved_on(watch.snapshot(now)):
            self._decide(pb.Plan(), final=False)
            self._order_all(pb.SupervisorMessage(teardown=pb.Teardown(leave_running=True)), now)
        else:
            super()._act(verdict, watch, now)

    def _review_members(self, watch: Watch, now: float) -> None:
        ranks, members = watch.observed, self.roster.members
        if len(ranks.lost_at) == len(members) and _world(self.roster.spares):  # Every node has been replaced.
            for node in members:
                self.roster.write_off(node)
            self._order_all(pb.SupervisorMessage(teardown=pb.Teardown()), now)
        elif now >= self._left_at and not ranks.failed:
            leavers = (node for node in self.roster.connected if node.leaving)
            self._dismiss([node for node in leavers if ranks.running.isdisjoint(self._ranks_of(node, watch))], now)

    def _finish_teardown(self, watch: Watch, now: float) -> None:
        self._await_next_attempt([node for node in self.roster.members if node.start], now)

    def _dismiss(self, leavers: list[Node], now: float) -> None:
        """Launchers mostly end together, and then each should have the job's last report."""
        if leavers and now >= self._left_at + TOGETHER_S:
            self._publish(now)
            for node in leavers:
                node.ready = pb.Ready()
                self._post.dismiss(node, 0)
                self._post.say(f"the launcher on {plain(node.name)} has ended")

    def _ending(self, leavings: list[pb.Leaving]) -> pb.Plan:
        if number := max(leaving.signal for leaving in leavings):
            return policy.stop(number)
        if status := next((leaving.exit_status for leaving in leavings if leaving.exit_status), 0):
            return pb.Plan(state=Report.FAILED, exit_status=status, text=f"failed with status {status}")
        if all(leaving.HasField("exit_status") for leaving in leavings):
            return self._policy.success()
        if self.watch is None:  # From here on it is a sidecar's job, and only the workers tell how it went.
            return pb.Plan(state=Report.STOPPED, text="has ended without a worker to watch")
        if self._plan.state == Report.SUCCEEDED:
            unknown = any(seen.exit.status_unknown for seen in self.watch.observed.seen.values())
            return pb.Plan(state=Report.STOPPED, text="has ended: its status is unknown") if unknown else self._plan
        return self._plan if self._plan.state == Report.STOPPED else policy.failure()

    @staticmethod
    def _ranks_of(node: Node, watch: Watch) -> Iterable[int]:
        return watch.observed.layout.ranks_of(node.start.node_rank) if node.start else ()


def _has_moved_on(snapshot: Snapshot) -> bool:
    """Some ranks have finished, and others have gone on to a new default group, as in a sweep. It has new peers."""
    done = [view for view in snapshot.ranks.values() if view.exited and view.seen.found_by_group and not view.status]
    if not done:
        return False
    last = max(view.creation(DEFAULT_GROUP) for view in done)
    return any(
        (view.call is not None and view.call.kind == Call.INIT) or view.creation(DEFAULT_GROUP) > max(last, 1)
        for view in snapshot.ranks.values()
    )


def _offers(nodes: Iterable[Node]) -> list[tuple[Node, pb.Offer]]:
    return [(node, node.ready.offer) for node in nodes if node.available and node.ready and node.ready.offer.workers]


def _world(nodes: Iterable[Node]) -> list[Node]:
    """Nodes whose offers hold each rank of one world once, in the order of their ranks."""
    worlds: dict[tuple[int, int], dict[int, tuple[Node, int]]] = defaultdict(dict)
    for node, offer in _offers(nodes):
        worlds[offer.world_size, offer.store_port][offer.first_rank] = node, offer.workers
    for (size, _), parts in worlds.items():
        chosen, rank = [], 0
        while rank < size and rank in parts:
            chosen.append(parts[rank][0])
            rank += parts[rank][1]
        if rank == size <= MAX_RANKS:
            return chosen
    return []
