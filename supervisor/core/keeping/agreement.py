"""Chooses what the ranks of one attempt restore: from memory on any node, else from --keep-dir, else nothing.

All ranks restore one step, or none does. RESTORE names one only after every rank has checked it, and a rank that has
checked one waits for the next order. Whenever all have checked the same one, that is the decision. So a supervisor that
takes over in between cannot come to another.
"""

from __future__ import annotations

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from nccl_supervisor.proto.v1.job_state_pb2 import KeptPast
from nccl_supervisor.proto.v1.keeping_pb2 import KeepOrder, NodeKeeping, RankKeeping, WrittenStep
from nccl_supervisor.supervisor.core.keeping import candidates, spoiled, stock
from nccl_supervisor.supervisor.core.keeping.candidates import Candidate, Places
from nccl_supervisor.supervisor.core.layout import Layout
from nccl_supervisor.supervisor.core.wording import keeping as words


@dataclass
class Sources:
    """Where state may come from, besides the ranks' own buffers."""

    past: KeptPast = field(default_factory=KeptPast)
    agents: Sequence[str] = ()  # Of the members, by place.
    nodes: Mapping[str, NodeKeeping] = field(default_factory=dict)  # Those that are connected, by agent.
    badly_linked: Collection[str] = ()  # Agents that are no members, and have failed the pair check.
    has_keep_dir: bool = False
    written: Sequence[WrittenStep] | None = None  # None until the folder has been listed.


class Agreement:
    """The step that is being checked, and why the ones before it would not do."""

    def __init__(self, layout: Layout, node_names: Sequence[str]) -> None:
        self.candidate: Candidate | None = None
        self.decision: KeepOrder | None = None
        self.needs_listing = False
        self.why_not_memory = ""
        self.why_not_keep_dir = ""
        self._layout = layout
        self._node_names = node_names
        self._rejected: set[int] = set()
        self._failed_agents: set[str] = set()

    def may_need_other_nodes(self, sources: Sources) -> bool:
        if self.decision or self.needs_listing:
            return False
        return self.candidate is None or not all(self._fetches(sources).values())

    def review(self, ranks: list[RankKeeping], sources: Sources) -> KeepOrder | None:
        """The next order, if one is due. The caller gives it its id."""
        if self.decision:
            return None
        if ranks[0].checked and all(rank.checked == ranks[0].checked for rank in ranks):
            from_keep_dir = self.candidate is not None and self.candidate.check.from_keep_dir
            self.decision = KeepOrder(kind=KeepOrder.RESTORE, snapshot=ranks[0].checked, from_keep_dir=from_keep_dir)
            return self.decision
        has_gone_on = any(rank.stage > RankKeeping.AGREEING for rank in ranks)
        if self.candidate and not self._has_failed(self.candidate, ranks, sources) and not has_gone_on:
            return None
        self.candidate = self._from_memory(ranks, sources) or (None if has_gone_on else self._from_keep_dir(sources))
        if self.candidate and not has_gone_on:
            self.candidate.check.others_follow = sources.has_keep_dir
            return self.candidate.check
        if self.needs_listing and not has_gone_on:
            return None
        if refusing := [number for number, rank in enumerate(ranks) if rank.refusal]:
            self._note(words.of_rank(refusing[0], ranks[refusing[0]].refusal), from_keep_dir=self.needs_listing)
        elif self.candidate and any(rank.stage == RankKeeping.AGREEING for rank in ranks):
            self._note(words.DID_NOT_WAIT, from_keep_dir=False)
        self.candidate, self.needs_listing, self.decision = None, False, KeepOrder(kind=KeepOrder.RESTORE)
        return self.decision

    def _fetches(self, sources: Sources) -> dict[int, NodeKeeping | None]:
        """By place, the answer of each node that has something to fetch."""
        assert self.candidate is not None
        answers = {place: sources.nodes.get(sources.agents[place]) for place in self.candidate.fetches}
        asked = self.candidate.check.id
        return {place: each if each and each.done_order == asked else None for place, each in answers.items()}

    def _has_failed(self, candidate: Candidate, ranks: list[RankKeeping], sources: Sources) -> bool:
        check = candidate.check
        if refusing := [number for number, rank in enumerate(ranks) if rank.refused == check.snapshot]:
            self._rejected.add(check.snapshot)
            self._note(words.of_rank(refusing[0], ranks[refusing[0]].refusal), from_keep_dir=check.from_keep_dir)
            return True
        failures = {place: each for place, each in self._fetches(sources).items() if each and each.failure}
        for place, answer in failures.items():
            self._note(words.on_node(self._node_names[place], answer.failure), from_keep_dir=False)
            if answer.failed_agent and answer.failed_agent not in self._failed_agents:
                self._failed_agents.add(answer.failed_agent)  # Replicas may have the same parts.
                return True
            self._rejected.add(check.snapshot)
        return bool(failures)

    def _note(self, why: str, *, from_keep_dir: bool) -> None:
        if from_keep_dir:
            self.why_not_keep_dir = self.why_not_keep_dir or why
        else:
            self.why_not_memory = self.why_not_memory or why

    def _from_memory(self, ranks: list[RankKeeping], sources: Sources) -> Candidate | None:
        """What one snapshot was refused for, an older one of the same workers would be refused for too."""
        if self._rejected or self.needs_listing:
            return None
        agents = [*sources.agents, *[""] * self._layout.nodes]
        nodes = {agent: node for agent, node in sources.nodes.items() if agent not in self._failed_agents}
        own = ((number, agents[self._layout.places[number]], rank.held) for number, rank in enumerate(ranks))
        holdings = itertools.chain(
            ((agent, each) for agent, node in nodes.items() for each in node.holdings),
            (pair for pair in stock.of_ranks(own) if pair[0] not in self._failed_agents),
        )
        peers = {agent: node.peer for agent, node in nodes.items() if node.HasField("peer")}
        places, reasons = Places(ranks, self._layout, agents, peers), []
        for kept in stock.gather(holdings):
            if kept.id <= sources.past.banned_up_to:
                reasons.append((len(kept.ranks), -kept.id, words.BANNED[sources.past.ban]))
            elif why := spoiled.why_is(sources.past, kept.id):
                reasons.append((len(kept.ranks), -kept.id, words.BANNED[why]))
            elif kept.id >= sources.past.superseded_below:
                if sources.badly_linked:  # A slow link never fails, and could hold up the attempt for hours.
                    kept.avoid(sources.badly_linked)
                if isinstance(found := candidates.from_memory(kept, places), Candidate):
                    return found
                reasons.append((len(kept.ranks), -kept.id, found))
        # The newest may have been cut short by the fault, so the fullest one tells what is really missing.
        self._note(max(reasons)[-1] if reasons else words.NOTHING_KEPT, from_keep_dir=False)
        return None

    def _from_keep_dir(self, sources: Sources) -> Candidate | None:
        self.needs_listing = sources.has_keep_dir and sources.written is None
        for step in sources.written or ():
            if step.id <= sources.past.keep_dir_banned_up_to:
                self._note(words.BANNED[sources.past.ban] if sources.past.ban else words.UNLOADABLE, from_keep_dir=True)
            elif why := spoiled.why_is(sources.past, step.id):
                self._note(words.BANNED[why], from_keep_dir=True)
            elif step.id not in self._rejected:
                return Candidate(KeepOrder(kind=KeepOrder.CHECK, snapshot=step.id, step=step.step, from_keep_dir=True))
        return None
