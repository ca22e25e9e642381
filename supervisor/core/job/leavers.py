"""The nodes that leave a job, or are drained from it. Each stays while its kept state or its supervisor is needed."""

from __future__ import annotations

import math

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.supervisor.core.events import RefusedError
from nccl_supervisor.supervisor.core.job import phases, plans
from nccl_supervisor.supervisor.core.job.keep_dir import KeepDir
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.job.roster import Node
from nccl_supervisor.supervisor.core.wording import job_log


def can_stay_on(node: Node) -> bool:
    """Nothing is about to end its process."""
    return node.leaving is not None and (node.leaving.unfit or node.leaving.drained) and not node.leaving.signal


class Leavers:
    """Those that have no ranks any more, and by when each must be let go."""

    def __init__(self, life: Lifecycle, keep_dir: KeepDir) -> None:
        self._life = life
        self._keep_dir = keep_dir
        self._deadlines: dict[Node, float] = {}
        self._drained: set[str] = set()  # By agent, since one that is cut off comes back as a new node.
        self._has_drained_member = -1, False  # As of that change to the roster.

    def __contains__(self, node: Node) -> bool:
        return node in self._deadlines

    @property
    def staying(self) -> int:
        return sum(node.leaving is None for node in self._life.roster.connected)

    @property
    def has_drained_member(self) -> bool:
        """It is asked at each event, and a large job has too many members to go through so often."""
        roster = self._life.roster
        if self._has_drained_member[0] != roster.changes:
            self._has_drained_member = roster.changes, any(map(_is_drained, roster.members))
        return self._has_drained_member[1]

    @property
    def in_a_hurry(self) -> list[Node]:
        """Those that hold state for the next attempt, and cannot stay for as long as that takes."""
        return [node for node, deadline in self._deadlines.items() if deadline < math.inf and self._is_needed(node)]

    def job_holds_without(self, leavers: list[Node]) -> bool:
        """A scheduler replaces an unfit node, so that one is worth a wait. But only once its process has ended."""
        hosts, has_enough = (
            [node for node in leavers if node.hosts_supervisor],
            self.staying >= self._life.spec.min_nodes,
        )
        if hosts:
            return has_enough and can_stay_on(hosts[0])
        return has_enough or (self.staying > 0 and all(node.leaving and node.leaving.unfit for node in leavers))

    def drain(self, name: str, now: float) -> None:
        life, node = self._life, self._node_named(name)
        if node.leaving:
            return
        if self.staying - (node.lost_at is None) < life.spec.min_nodes:
            raise RefusedError(job_log.no_node_to_spare(node.name, life.spec))
        if node.start and self.staying <= len(life.roster.members) and (value := self._lost_by_resize()):
            raise RefusedError(job_log.drain_would_lose(node.name, value))
        node.leaving = pb.Leaving(drained=True)
        life.roster.changes += 1
        life.out.say(job_log.draining(node.name))
        if node.start is None or life.state.phase in phases.BETWEEN_ATTEMPTS:
            self.add(node, now)

    def call_off_drains_without_spare(self) -> None:
        """The spare may have gone since the drain was ordered."""
        life = self._life
        if self.has_drained_member and self.staying < life.spec.min_nodes and not life.state.plan.final:
            for node in filter(_is_drained, life.roster.members):
                node.leaving = None
                life.out.say(job_log.drain_called_off(node.name))
            life.roster.changes += 1

    def add(self, node: Node, now: float) -> None:
        life, leaving = self._life, node.leaving or pb.Leaving()
        if node not in self._deadlines:
            if leaving.drained:
                self._drained.add(node.agent)
                life.out.send([node], pb.SupervisorMessage(leave=leaving))
            if node.hosts_supervisor:
                life.out.say(job_log.STAYS_TO_SUPERVISE, [node])
        deadline = math.inf if can_stay_on(node) else now + life.spec.shutdown_timeout_s
        self._deadlines[node] = min(self._deadlines.get(node, math.inf), deadline)

    def take_back(self, node: Node) -> bool:
        """Returns whether this new spare is a drained node that has not heard of it."""
        if node.agent in self._drained and node.leaving is None:
            node.leaving = pb.Leaving(drained=True)
            self.add(node, math.inf)
        return node in self

    def let_go(self, now: float) -> None:
        life = self._life
        for node, deadline in list(self._deadlines.items()):
            if life.roster.nodes.get(node.agent) is not node:
                del self._deadlines[node]
            elif not node.hosts_supervisor and (not (is_needed := self._is_needed(node)) or now >= deadline):
                if is_needed:
                    life.out.say(job_log.hand_over_cut_short(node.name, life.spec))
                life.out.dismiss(node, 0 if _is_drained(node) else 1)

    def _is_needed(self, node: Node) -> bool:
        life, phase = self._life, self._life.state.phase
        if node.agent not in life.kept or not life.kept[node.agent].holdings or life.keeping is None:
            return False
        if self._keep_dir.is_holding_up or self._keep_dir.needs(node.agent) or phase in phases.STOPPING:
            return True
        if phase in phases.BETWEEN_ATTEMPTS:
            return not plans.is_ending(life.state.plan) and self.staying >= life.spec.min_nodes
        if can_stay_on(node):  # A bad spare often shows itself only when its workers start.
            return life.keeping.agreement.decision is None
        return life.keeping.agreement.may_need_other_nodes(life.sources())

    def _lost_by_resize(self) -> str:
        """The name of a kept value that another number of ranks could not restore."""
        life = self._life
        kept = life.keeping.whole_job(life.sources().agents) if life.keeping else None
        return kept.unshared_value if kept and (self._keep_dir.trouble or not self._keep_dir.is_in_use) else ""

    def _node_named(self, name: str) -> Node:
        """Several agents on one machine are told apart by their ids."""
        nodes, spec = self._life.roster.nodes.values(), self._life.spec
        found = [node for node in nodes if name in (node.name, f"{node.name}/{node.agent}")]
        found = found or [
            node for node in nodes if name.partition(".")[0].lower() == node.name.partition(".")[0].lower()
        ]
        if not found:
            raise RefusedError(job_log.unknown_node(name, spec, sorted({node.name for node in nodes})))
        if len(found) > 1:
            raise RefusedError(
                job_log.ambiguous_node(name, spec, [job_log.node_choice(n.name, n.agent, n.last_place) for n in found])
            )
        return found[0]


def _is_drained(node: Node) -> bool:
    return node.leaving is not None and node.leaving.drained
