"""Decides when a job's report and state go out, to the history and to the agents."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.core.events import Action, Save, Send
from nccl_supervisor.supervisor.core.job import copies, phases
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.job.roster import Node

FULL_COPIES = 8  # So many agents get the whole state. The others get the short copy.
_PUBLISH_EVERY_S = 0.5
_RANKS_PUBLISHED_PER_S = 2000


class Publisher:
    """What was last published, and the copies of that revision for nodes that greet us later.

    A change of the state is published at once, and ahead of the orders that follow from it. So no agent ever obeys an
    order that the next supervisor cannot learn of. A change that only the report shows may wait a moment.
    """

    def __init__(self, life: Lifecycle, make_report: Callable[[float], Report]) -> None:
        self.report_is_stale = True
        self._life = life
        self._make_report = make_report
        self._published: object = None
        self._next_report_at = self._copied_at = 0.0
        self._full = self._short = self._stored = pb.StateCopy()
        self._newcomers: list[Node] = []

    def add_newcomer(self, node: Node) -> None:
        self._newcomers.append(node)
        self.report_is_stale = True

    def inherit_ending(self, last_copy: pb.StateCopy | None, now: float) -> None:
        """An earlier supervisor has published the job's end already."""
        self._stored, self._copied_at = last_copy or pb.StateCopy(), now
        self._take_as_published()

    def last_copy(self, now: float) -> pb.StateCopy:
        """An ended job has no state, so for that one it is the last before its end."""
        return self._aged(self._stored, now)

    def publish(self, dismissed: list[Node], now: float) -> list[Action]:
        """The nodes that have just been `dismissed` get it too: a launcher writes its last report before it exits."""
        life, newcomers, self._newcomers = self._life, self._newcomers, []
        ended, changed = life.state.phase == phases.ENDED, self._fingerprint() != self._published
        if ended and not changed:
            late = [node for node in dismissed if node.wants_report]
            return self._send_report(self._make_report(now), late) if late else []
        if not changed and (not self.report_is_stale or now < self._next_report_at):
            return self._send_copies(newcomers, now)
        report, nodes = self._make_report(now), [*life.roster.connected, *dismissed]
        if changed and not ended:
            self._copy_state(report, now)
        self._take_as_published()
        readers = [node for node in nodes if node.wants_report]
        # Small changes wait longer in a large job, whose report takes every rank and may go to every node.
        cost_s = len(report.ranks) * (1 + len(readers) / 100) / _RANKS_PUBLISHED_PER_S
        self._next_report_at = now + max(_PUBLISH_EVERY_S, cost_s)
        may_go_on = not ended or report.ending_cause == Report.ALL_NODES_LOST
        actions: list[Action] = [Save(report, self.last_copy(now) if may_go_on else None)]
        if not ended:
            actions += self._send_copies(nodes if changed else newcomers, now)
        return actions + (self._send_report(report, readers) if readers else [])

    def _send_report(self, report: Report, readers: list[Node]) -> list[Action]:
        message = pb.SupervisorMessage(report=report, attempt=self._life.out.attempt)
        return [Send(node.agent, message) for node in readers]

    def _take_as_published(self) -> None:
        self._published, self.report_is_stale = self._fingerprint(), False

    def _fingerprint(self) -> object:
        life = self._life
        if life.state.phase == phases.ENDED:  # A node that greets us now changes nothing.
            return life.state.plan.SerializeToString()
        return life.state.SerializeToString(), life.roster.changes, life.journal.changes, life.held_until

    def _copy_state(self, report: Report, now: float) -> None:
        self._life.state.revision += 1
        state = copies.gather(self._life, report, now)
        self._full, self._copied_at = copies.pack(state), now
        copies.shorten_history(state)  # In a file, the report stands beside the state.
        self._stored = copies.pack(state)
        copies.shorten_members(state)
        self._short = copies.pack(state)

    def _send_copies(self, nodes: list[Node], now: float) -> list[Action]:
        if not nodes:
            return []
        keepers = (node for node in self._life.roster.nodes.values() if node.keeps_state and node.lost_at is None)
        first = set(itertools.islice(keepers, FULL_COPIES))
        full, short = (pb.SupervisorMessage(state=self._aged(copy, now)) for copy in (self._full, self._short))
        return [Send(node.agent, full if node in first else short) for node in nodes if node.keeps_state]

    def _aged(self, copy: pb.StateCopy, now: float) -> pb.StateCopy:
        aged = pb.StateCopy()
        aged.CopyFrom(copy)
        aged.age_s += now - self._copied_at
        return aged
