"""Collects the actions that one event gives rise to."""

from __future__ import annotations

from collections.abc import Iterable

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.core.events import Action, Save, Send
from nccl_supervisor.supervisor.core.job.roster import Node, Roster

_PUBLISH_EVERY_S = 0.5
_RANKS_PUBLISHED_PER_S = 2000


class Courier:
    def __init__(self, roster: Roster) -> None:
        self.attempt = 0  # Stamped on every message.
        self.next_publish_at = 0.0
        self._roster = roster
        self._actions: list[Action] = []

    def take(self) -> list[Action]:
        actions, self._actions = self._actions, []
        return actions

    def send(self, nodes: Iterable[Node], message: pb.SupervisorMessage, attempt: int | None = None) -> None:
        message.attempt = self.attempt if attempt is None else attempt
        self._actions += [Send(node.agent, message) for node in nodes if node.lost_at is None]

    def say(self, text: str, nodes: Iterable[Node] | None = None) -> None:
        self.announce(pb.Notice(text=text), nodes)

    def announce(self, notice: pb.Notice, nodes: Iterable[Node] | None = None) -> None:
        self.send(self._roster.nodes.values() if nodes is None else nodes, pb.SupervisorMessage(notice=notice))

    def dismiss(self, node: Node, exit_status: int) -> None:
        self.send([node], pb.SupervisorMessage(end=pb.End(exit_status=exit_status)))
        self._roster.remove(node)

    def publish(self, report: Report, now: float) -> None:
        readers = [node for node in self._roster.connected if node.wants_report]
        # Small changes wait longer in a large job, whose report takes every rank and may go to every node.
        cost_s = len(report.ranks) * (1 + len(readers) / 100) / _RANKS_PUBLISHED_PER_S
        self.next_publish_at = now + max(_PUBLISH_EVERY_S, cost_s)
        self._actions.append(Save(report))
        if readers:
            self.send(readers, pb.SupervisorMessage(report=report))
