"""Whether a job has the nodes to start, to grow, or to go on without some."""

from __future__ import annotations

from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec
from nccl_supervisor.supervisor.core.job.roster import STRIKES_TO_SWAP, Node, Roster

# Nodes of one job get their signals, and arrive, within a moment of each other.
TOGETHER_S = 2.0
_REGROUP_S = 3.0


class Quorum:
    def __init__(self, spec: JobSpec, roster: Roster, now: float) -> None:
        self._spec = spec
        self._roster = roster
        self._enough_since: float | None = None
        self._not_before = now

    @property
    def count(self) -> int:
        return sum(node.available for node in self._roster.nodes.values())

    @property
    def count_text(self) -> str:
        count, spec = self.count, self._spec
        return f"{count} of {spec.min_nodes if count < spec.min_nodes else spec.max_nodes} nodes"

    def regroup(self, now: float) -> None:
        """The job is older than we are. Its other nodes may be training, and get a moment to say so."""
        self._not_before = now + _REGROUP_S

    def is_reached(self, now: float, *, first: bool) -> bool:
        if (count := self.count) < self._spec.min_nodes:
            self._enough_since = None
            return False
        if self._enough_since is None:
            self._enough_since = now
        # After a fault, training sooner beats training wider.
        last_call_s = self._spec.last_call_s if first and count < self._spec.max_nodes else 0.0
        return now >= max(self._not_before, self._enough_since + last_call_s)

    def newcomers(self, now: float) -> int:
        """How many spares a job that is below its largest size should be restarted for."""
        roster = self._roster
        room = self._spec.max_nodes - len(roster.members)
        if not room or len(roster.nodes) <= len(roster.members):
            return 0
        sound = [node for node in roster.spares if node.strikes < STRIKES_TO_SWAP]
        more_may_follow = 0 < len(sound) < room and now - sound[-1].arrived_at < TOGETHER_S
        return 0 if more_may_follow else min(len(sound), room)

    def holds_without(self, leavers: list[Node]) -> bool:
        """A scheduler replaces an unfit node, so that one is worth a wait."""
        staying = sum(node.leaving is None for node in self._roster.connected)
        replaceable = staying > 0 and all(node.leaving and node.leaving.unfit for node in leavers)
        return not any(node.hosts_supervisor for node in leavers) and (staying >= self._spec.min_nodes or replaceable)
