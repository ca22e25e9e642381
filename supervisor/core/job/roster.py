"""The nodes of a job: who may join, who has a place in the attempt, and who waits as a spare."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.transport import MAX_NODES
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.reasons import NodeLeft
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.events import RefusedError
from nccl_supervisor.supervisor.core.layout import Layout

STRIKES_TO_SWAP = 2


@dataclass(eq=False)
class Node:
    agent: str  # Empty for a member that a new supervisor has yet to hear from.
    name: str
    arrived_at: float
    wants_report: bool = False
    hosts_supervisor: bool = False
    sidecar: bool = False
    wanted_place: int | None = None
    start: pb.Start | None = None  # Set while it is a member of the current attempt.
    last_place: int | None = None
    ready: pb.Ready | None = None  # Set while it runs nothing.
    fenced: bool = False
    lost_at: float | None = None
    leaving: pb.Leaving | None = None
    blamed: bool = False  # Its leaving has an incident.
    strikes: int = 0  # Hardware-like faults that it has been blamed for.

    @property
    def available(self) -> bool:
        return self.ready is not None and self.lost_at is None and self.leaving is None


class Roster:
    def __init__(self, spec: pb.JobSpec, workers: int) -> None:
        self._spec = spec
        self.workers = workers  # On each node, unless the job is escorted.
        self.host_node = ""  # Whose launcher hosts the supervisor.
        self.nodes: dict[str, Node] = {}  # By agent, in the order of their arrival.
        self.members: list[Node] = []  # By place. After a teardown, those of the last attempt.

    @property
    def connected(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.lost_at is None]

    @property
    def spares(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.start is None and node.available]

    def admit(self, hello: pb.Hello, now: float) -> Node:
        if hello.agent_id not in self.nodes:
            self._check(hello)
            wanted = hello.node_rank if hello.HasField("node_rank") else None
            self.nodes[hello.agent_id] = Node(
                hello.agent_id, hello.node, now, hello.wants_report, hello.hosts_supervisor, hello.sidecar, wanted
            )
            self.host_node = hello.node if hello.hosts_supervisor else self.host_node
        self.nodes[hello.agent_id].lost_at = None
        return self.nodes[hello.agent_id]

    def remove(self, node: Node) -> None:
        if self.nodes.get(node.agent) is node:  # Its agent may have come back as a new node since.
            del self.nodes[node.agent]

    def write_off(self, node: Node) -> None:
        """If it returns, it is a stranger with an old attempt to end."""
        node.start = None
        self.remove(node)

    def parting_verdict(self, nodes: list[Node]) -> Verdict:
        firsts = sorted(node.start.first_rank for node in nodes if node.start)
        ranks = [rank for first in firsts for rank in range(first, first + self.workers)]
        leaving = nodes[0].leaving or pb.Leaving()
        return Verdict(Incident.NODE, ranks, NodeLeft(nodes[0].name, leaving.signal, leaving.reason))

    def expect(self, start: pb.Start, now: float) -> None:
        """Make room for the members of an attempt that an earlier supervisor started."""
        for node in self.members:
            node.start = None
        self.members = []
        for place, own in enumerate(_starts(start)):
            self.members.append(Node("", f"node {place}", now, start=own, last_place=place, lost_at=now))

    def claim(self, node: Node, start: pb.Start) -> bool:
        """Give a node back the place that it says it has, if that is one of this attempt's and is free."""
        holder = self.members[start.node_rank] if start.node_rank < len(self.members) else None
        if holder is None or holder.agent or holder.start is None or holder.start.id != start.id:
            return False
        node.start, node.last_place, self.members[start.node_rank] = holder.start, start.node_rank, node
        return True

    def choose(self) -> list[Node]:
        """The members of the next attempt, by place. A node keeps its ranks unless the job shrinks below them."""
        available = [node for node in self.nodes.values() if node.available]
        # Members before spares, except those with strikes against them: they stay only if nobody else can.
        available.sort(key=lambda node: (node.strikes >= STRIKES_TO_SWAP, node.last_place is None))
        sound = sum(node.strikes < STRIKES_TO_SWAP for node in available)
        chosen = available[: max(min(sound, self._spec.max_nodes), len(self.members), self._spec.min_nodes)]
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

    def seat(self, chosen: list[Node], start: pb.Start) -> None:
        for node in self.nodes.values():
            node.start = node.last_place = None
        self.members = chosen
        for node, own in zip(chosen, _starts(start), strict=True):
            node.start, node.last_place, node.ready, node.fenced = own, own.node_rank, None, False

    def _check(self, hello: pb.Hello) -> None:
        ours, theirs = self._spec, hello.job
        if theirs.escorted != ours.escorted:
            commands = ("`supervisor run`", "`supervisor agent`")
            raise RefusedError(
                f"job {ours.name} runs under {commands[ours.escorted]}, and this node under "
                f"{commands[theirs.escorted]}. Give one of them another --job."
            )
        shapes = {
            "--nnodes": (_nodes_text(theirs), _nodes_text(ours)),
            "--nproc-per-node": (hello.workers, self.workers),
            "--max-restarts": (theirs.max_restarts, ours.max_restarts),
        }
        for flag, (given, known) in shapes.items():
            if given != known and not ours.escorted:
                raise RefusedError(
                    f"this node has {flag}={given}, but job {ours.name} has {flag}={known}. Give all the same."
                )
        if len(self.nodes) >= MAX_NODES:
            raise RefusedError(f"job {ours.name} already has {MAX_NODES} nodes, which is the limit")
        if hello.HasField("node_rank") and not hello.joined:
            rivals = (node for node in self.nodes.values() if node.wanted_place == hello.node_rank)
            if rival := next((node for node in rivals if node.lost_at is None and node.leaving is None), None):
                raise RefusedError(
                    f"{plain(rival.name)} already has --node-rank={hello.node_rank}. Give each node its own."
                )


def _starts(common: pb.Start) -> Iterator[pb.Start]:
    """Each node's own, by place."""
    layout = Layout(common)
    for place in range(layout.nodes):
        start = pb.Start()
        start.CopyFrom(common)
        start.node_rank, start.first_rank = place, layout.ranks_of(place).start
        yield start


def _nodes_text(spec: pb.JobSpec) -> str:
    return str(spec.min_nodes) if spec.min_nodes == spec.max_nodes else f"{spec.min_nodes}:{spec.max_nodes}"
