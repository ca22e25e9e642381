"""Whether a job has the nodes to start, to grow, or to go on without some, and which nodes it takes."""

from __future__ import annotations

import itertools

from nccl_supervisor.proto import timeouts
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec
from nccl_supervisor.supervisor.core.job.roster import Node, Roster

_STRIKES_TO_SWAP = 2


class Quorum:
    """Reads the roster against the job's size. It remembers only since when there have been enough nodes."""

    def __init__(self, spec: JobSpec, roster: Roster) -> None:
        self._spec = spec
        self._roster = roster
        self._enough_since: float | None = None

    @property
    def count(self) -> int:
        return sum(node.available for node in self._roster.nodes.values())

    def is_suspect(self, node: Node) -> bool:
        return self._roster.strikes_against(node) >= _STRIKES_TO_SWAP or self._roster.has_failed_pair_check(node)

    def is_reached(self, now: float, *, first: bool) -> bool:
        if (count := self.count) < self._spec.min_nodes:
            self._enough_since = None
            return False
        if self._enough_since is None:
            self._enough_since = now
        # After a fault, training sooner beats training wider.
        last_call_s = self._spec.last_call_s if first and count < self._spec.max_nodes else 0.0
        return now >= self._enough_since + last_call_s

    def newcomers(self, now: float) -> int:
        """How many spares a job that is below its largest size should be restarted for."""
        roster = self._roster
        room = self._spec.max_nodes - len(roster.members)
        if not room or len(roster.nodes) <= len(roster.members):
            return 0
        sound = [node for node in roster.spares if not self.is_suspect(node)]
        more_may_follow = 0 < len(sound) < room and now - sound[-1].arrived_at < timeouts.TOGETHER_S
        return 0 if more_may_follow else min(len(sound), room)

    def choose(self) -> list[Node]:
        """The members of the next attempt, by place."""
        available = [node for node in self._roster.nodes.values() if node.available]
        suspects = set(filter(self.is_suspect, available))
        # Members before spares, except suspects: those stay only if nobody else can.
        available.sort(key=lambda node: (node in suspects, node.last_place is None))
        sound = min(len(available) - len(suspects), self._spec.max_nodes)
        return _by_place(available[: max(sound, len(self._roster.members), self._spec.min_nodes)])


def _by_place(chosen: list[Node]) -> list[Node]:
    """A node keeps its ranks unless the job shrinks below them."""
    places: dict[int, Node] = {}
    for attribute in ("wanted_place", "last_place"):
        seated = set(places.values())
        for node in chosen:
            if node not in seated and (place := getattr(node, attribute)) is not None:
                places.setdefault(place, node)
    free, seated = (place for place in itertools.count() if place not in places), set(places.values())
    # By name, as under torchrun: neighbours by name tend to share a switch, and neighbours by rank talk most.
    by_name = sorted(chosen, key=lambda node: node.name)
    places.update({next(free): node for node in by_name if node not in seated})
    # Those beyond the end fill the gaps, so that the others keep their ranks.
    beyond = (places[place] for place in sorted(places) if place >= len(chosen))
    return [places.get(place) or next(beyond) for place in range(len(chosen))]
