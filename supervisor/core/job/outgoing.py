"""Collects the messages that one event gives rise to."""

from __future__ import annotations

from collections.abc import Iterable

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.supervisor.core.events import Send
from nccl_supervisor.supervisor.core.job.roster import Node, Roster


class Outgoing:
    """The messages to send, in order. One to a lost node is dropped: it catches up when it greets us again."""

    def __init__(self, roster: Roster) -> None:
        self.attempt = self.term = 0  # Stamped on every message.
        self._roster = roster
        self._sends: list[Send] = []
        self._dismissed: list[Node] = []

    def take(self) -> tuple[list[Send], list[Node]]:
        """The messages, and the nodes that they tell to go."""
        taken, self._sends, self._dismissed = (self._sends, self._dismissed), [], []
        return taken

    def send(self, nodes: Iterable[Node], message: pb.SupervisorMessage, attempt: int | None = None) -> None:
        message.attempt, message.term = self.attempt if attempt is None else attempt, self.term
        self._sends += [Send(node.agent, message) for node in nodes if node.lost_at is None]

    def say(self, text: str, nodes: Iterable[Node] | None = None) -> None:
        self.announce(pb.Notice(text=text), nodes)

    def announce(self, notice: pb.Notice, nodes: Iterable[Node] | None = None) -> None:
        self.send(self._roster.nodes.values() if nodes is None else nodes, pb.SupervisorMessage(notice=notice))

    def dismiss(self, node: Node, exit_status: int) -> None:
        self.send([node], pb.SupervisorMessage(end=pb.End(exit_status=exit_status)))
        self._roster.remove(node)
        self._dismissed.append(node)
