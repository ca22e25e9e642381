"""The nodes of a job: who has a place in the attempt, who waits as a spare, and who has been blamed."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.job_state_pb2 import Member, Strikes
from nccl_supervisor.proto.v1.pair_check_pb2 import PairAnswer
from nccl_supervisor.supervisor.core.layout import Layout

_MAX_STRUCK_NODES = 128


@dataclass(eq=False)
class Node:
    """What one agent has told us, and its part in the attempt."""

    agent: str  # Empty for a member of which a new supervisor knows only the place.
    name: str
    arrived_at: float
    wants_report: bool = False
    keeps_state: bool = False
    checks_pairs: bool = False
    hosts_supervisor: bool = False
    sidecar: bool = False
    command: str = ""  # A digest, if it has given one.
    wanted_place: int | None = None
    last_run: tuple[int, pb.Start] | None = None  # The attempt that it runs or last ran, as far as we know.
    start: pb.Start | None = None  # Set while it is a member that has not been written off.
    last_place: int | None = None  # In the current attempt, or between attempts in the last.
    ready: pb.Ready | None = None  # Set while it runs nothing.
    fenced: bool = False
    lost_at: float | None = None
    leaving: pb.Leaving | None = None
    blamed: bool = False  # Its leaving has an incident.
    finished: bool = False  # Its ranks and its launcher have ended, while other nodes train on.
    pair_answer: PairAnswer | None = None  # Its last.

    @property
    def available(self) -> bool:
        return self.ready is not None and self.lost_at is None and self.leaving is None

    def place_in(self, attempt: pb.Start) -> int | None:
        """By its own account."""
        return self.last_run[1].node_rank if self.last_run and self.last_run[1].id == attempt.id else None


class Roster:
    """The nodes that are connected or still awaited, the members by place, and the strikes against any node."""

    def __init__(self, workers: int) -> None:
        self.workers = workers  # On each node, unless another launcher starts them.
        self.host_node = ""  # Whose launcher hosts the supervisor.
        self.nodes: dict[str, Node] = {}  # By agent, in the order of their arrival.
        self.members: list[Node] = []  # By place. Between attempts, those of the last.
        self.strikes: dict[str, Strikes] = {}  # By agent. They outlast its Node.
        self.changes = 0  # To what a JobState holds of the members.
        self._places: dict[str, int] = {}  # By agent.

    @property
    def connected(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.lost_at is None]

    @property
    def spares(self) -> list[Node]:
        return [node for node in self.nodes.values() if node.start is None and node.available]

    @property
    def awaited(self) -> list[Node]:
        """The members that have not been written off."""
        return [node for node in self.members if node.start]

    def admit(self, hello: pb.Hello, attempt: int, now: float) -> Node:
        if hello.agent_id not in self.nodes:
            self.nodes[hello.agent_id] = Node(
                hello.agent_id,
                hello.node,
                now,
                wants_report=hello.wants_report,
                hosts_supervisor=hello.hosts_supervisor,
                sidecar=hello.sidecar,
                command=hello.command_digest,
                checks_pairs=hello.checks_pairs,
                wanted_place=hello.node_rank if hello.HasField("node_rank") else None,
            )
            self.host_node = hello.node if hello.hosts_supervisor else self.host_node
        node = self.nodes[hello.agent_id]
        node.keeps_state = hello.keeps_state  # A sidecar may have been upgraded.
        node.lost_at, node.ready = None, None  # It says next whether it is ready.
        node.last_run = (attempt, hello.start) if hello.HasField("start") else None
        return node

    def remove(self, node: Node) -> None:
        if self.nodes.get(node.agent) is node:  # Its agent may have come back as a new node since.
            del self.nodes[node.agent]

    def write_off(self, node: Node) -> None:
        """If it returns, it is a stranger with an old attempt to end."""
        self.changes += node.start is not None
        node.start = None
        self.remove(node)

    def note_finished(self, node: Node) -> None:
        node.ready, node.finished = pb.Ready(), True
        self.changes += 1

    def strike(self, node: Node) -> None:
        self._renewed_record(node).count += 1

    def note_failed_pair_check(self, node: Node) -> None:
        self._renewed_record(node).failed_pair_check = True
        self.changes += 1

    def note_passed_pair_check(self, node: Node) -> None:
        for record in self._records_of(node):
            self.changes += record.failed_pair_check
            record.failed_pair_check = False

    def strikes_against(self, node: Node) -> int:
        return sum(record.count for record in self._records_of(node))

    def has_failed_pair_check(self, node: Node) -> bool:
        return any(record.failed_pair_check for record in self._records_of(node))

    def seat(self, chosen: list[Node], start: pb.Start) -> None:
        self._set_members(chosen)
        for node, own in zip(chosen, _starts(start), strict=True):
            node.start, node.last_place = own, own.node_rank
            node.ready, node.fenced, node.blamed = None, False, False

    def describe_members(self) -> Iterator[Member]:
        for place, node in enumerate(self.members):
            marks = {"blamed": node.blamed, "written_off": node.start is None, "finished": node.finished}
            yield Member(place=place, agent=node.agent, name=node.name, leaving=node.leaving, **marks)

    def restore_members(self, start: pb.Start, described: Iterable[Member], now: float) -> None:
        """Takes the members from an earlier supervisor's state. Each counts as lost until it claims its place."""
        known, members = {member.place: member for member in described}, []
        for place, own in enumerate(_starts(start)):
            member = known.get(place) or Member(name=f"node {place}")
            node = Node(member.agent, member.name, now, last_place=place, blamed=member.blamed, lost_at=now)
            node.start = None if member.written_off else own
            node.leaving = member.leaving if member.HasField("leaving") else None
            if member.finished:
                node.lost_at = None
                self.note_finished(node)
            members.append(node)
        self._set_members(members)
        for node in list(self.nodes.values()):
            self.claim(node, start)
            if node.start is None and node.lost_at is not None:
                self.remove(node)

    def claim(self, node: Node, attempt: pb.Start) -> None:
        """Gives a node its place in the attempt, if it has one that is still open."""
        place = self._places.get(node.agent, node.place_in(attempt))
        if place is None or place >= len(self.members):
            return
        node.last_place, holder = place, self.members[place]
        if holder.start and holder.agent in ("", node.agent):
            node.start, node.leaving, node.blamed = holder.start, node.leaving or holder.leaving, holder.blamed
            self.changes += self.members[place].leaving != node.leaving
            self.members[place], self._places[node.agent] = node, place

    def _renewed_record(self, node: Node) -> Strikes:
        record = self.strikes.pop(node.agent, None) or Strikes(agent=node.agent, name=node.name)
        self.strikes[node.agent] = record
        if len(self.strikes) > _MAX_STRUCK_NODES:
            del self.strikes[next(iter(self.strikes))]
        return record

    def _records_of(self, node: Node) -> Iterator[Strikes]:
        """A new agent takes on the records of those that have gone from its machine."""
        for agent, record in self.strikes.items():
            if agent == node.agent or (record.name == node.name and agent not in self.nodes):
                yield record

    def _set_members(self, members: list[Node]) -> None:
        self.changes += 1
        for node in self.nodes.values():
            node.start = node.last_place = None
        self.members = members
        self._places = {node.agent: place for place, node in enumerate(members) if node.agent}


def _starts(common: pb.Start) -> Iterator[pb.Start]:
    """Each node's own, by place."""
    layout = Layout(common)
    for place in range(layout.nodes):
        start = pb.Start()
        start.CopyFrom(common)
        start.node_rank, start.first_rank = place, layout.ranks_of(place).start
        yield start
