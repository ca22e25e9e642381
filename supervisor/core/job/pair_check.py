"""Holds up the attempt that follows a `network` incident, until pairs of nodes have shown which node is bad.

An incident gets one check. It is marked as soon as the check begins, so a supervisor that takes over starts no other.
"""

from __future__ import annotations

import itertools

from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.v1.pair_check_pb2 import InfinibandPort, PairResult
from nccl_supervisor.proto.v1.report_pb2 import Evidence, Incident
from nccl_supervisor.supervisor.core.diagnosis import pairs
from nccl_supervisor.supervisor.core.job.leavers import Leavers
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.job.pair_rounds import PairRounds
from nccl_supervisor.supervisor.core.job.quorum import Quorum
from nccl_supervisor.supervisor.core.job.roster import Node
from nccl_supervisor.supervisor.core.layout import Layout
from nccl_supervisor.supervisor.core.wording import pair_check as words

_MAX_PAIRS_KEPT = 32
_MAX_PORTS_KEPT = 64


class PairChecker:
    """Decides whether there is a check, and carries its results into the incident, the roster and the log."""

    def __init__(self, life: Lifecycle, quorum: Quorum, leavers: Leavers) -> None:
        self._life = life
        self._quorum = quorum
        self._leavers = leavers
        self._rounds: PairRounds | None = None

    @property
    def waiting_text(self) -> str:
        """Empty unless a check is under way."""
        return words.under_way(self._rounds.round) if self._rounds else ""

    def holds_up_start(self, now: float) -> bool:
        """Called at each event between attempts, unless --keep-dir holds the job up.

        The event that ends a check starts nothing. What the check has found may change the next attempt's size, and
        shards must then first go to --keep-dir.
        """
        life = self._life
        incident = life.journal.timeline.incident
        if not incident or incident.attempt != life.attempt or incident.kind != Incident.NETWORK or incident.ranks:
            self._rounds = None
            return False
        if not incident.HasField("pair_check") and life.state.start.nodes > 1:
            self._rounds = self._begin(incident, now)
        is_checking = self._rounds is not None
        if self._rounds and self._rounds.advance(now):
            self._conclude(incident, self._rounds, now)
            self._rounds = None
        elif self._rounds and (leavers := self._leavers.in_a_hurry):
            self._call_off(incident, self._rounds, leavers[0], now)
            self._rounds = None
        return is_checking

    def _begin(self, incident: Incident, now: float) -> PairRounds | None:
        life = self._life
        life.journal.begin_pair_check(incident)
        present = [node for node in life.roster.awaited if node.available] + life.roster.spares
        able = [node for node in present if node.checks_pairs]
        # A spare that is still bad would cost two limits. But it may have been repaired, and be the only third node.
        worth_testing = [node for node in able if node.start or not life.roster.has_failed_pair_check(node)]
        able = worth_testing if len(worth_testing) >= pairs.FEWEST_NODES else able
        too_old = [node.name for node in present if not node.checks_pairs]
        if len(able) < pairs.FEWEST_NODES or not incident.evidence.ranks:
            life.journal.end_pair_check(incident, [], took_s=0.0)
            life.out.say(words.too_few(len(able), too_old) if incident.evidence.ranks else words.BACKEND_UNKNOWN)
            return None
        nccl = _used_nccl(incident.evidence)
        life.out.say(words.beginning(len(able), too_old, nccl=nccl))
        return PairRounds(life, able, now, nccl=nccl)

    def _call_off(self, incident: Incident, rounds: PairRounds, leaver: Node, now: float) -> None:
        """A bad node that stays costs one more restart. State that leaves with its node may cost hours of work."""
        rounds.finish()
        line = words.called_off(leaver.name)
        self._life.journal.end_pair_check(incident, [line], took_s=now - rounds.began_at)
        self._life.out.say(line)

    def _conclude(self, incident: Incident, rounds: PairRounds, now: float) -> None:
        life, found = self._life, pairs.bad_nodes(rounds.trials)
        bad = [] if isinstance(found, pairs.Doubt) else [rounds.nodes[agent] for agent in found]
        for agent in pairs.good_nodes(rounds.trials):
            life.roster.note_passed_pair_check(rounds.nodes[agent])
        for node in bad:
            life.roster.note_failed_pair_check(node)
        took_s, results = now - rounds.began_at, _results(rounds, bad)
        lines = [words.nobody(found, took_s)] if isinstance(found, pairs.Doubt) else self._fates(rounds, bad, took_s)
        lines += words.left_out([(rounds.nodes[agent].name, why) for agent, why in rounds.dropped.items()])
        ports = _ports(bad or _suspects(rounds))
        incident.evidence.pairs.extend(results)
        incident.evidence.infiniband_ports.extend(ports)
        incident.pair_check.bad_nodes.extend(plain(node.name) for node in bad)
        # A bad spare is worth knowing of, but it was no part of the attempt that failed.
        if places := {node.last_place: node.name for node in bad if node.last_place is not None}:
            layout, names = Layout(life.state.start), list(places.values())
            incident.ranks.extend(rank for place in sorted(places) for rank in layout.ranks_of(place))
            incident.summary, incident.hint = words.summary(incident.summary, names), words.hint(names)
        life.journal.end_pair_check(incident, lines, took_s=took_s)
        life.out.say(words.for_the_log(lines, results, ports))

    def _fates(self, rounds: PairRounds, bad: list[Node], took_s: float) -> list[str]:
        chosen = {node.agent for node in self._quorum.choose()}
        findings = []
        for node in bad:
            own = [trial for trial in rounds.trials if node.agent in trial.pair]
            partners = [(rounds.nodes[_other(trial.pair, node.agent)].name, trial.failed) for trial in own]
            if node.agent in chosen:
                fate = words.KEPT
            elif self._life.roster.nodes.get(node.agent) is not node or not node.available:
                fate = words.GONE
            else:
                fate = words.STAYS_A_SPARE if node.last_place is None else words.SWAPPED
            findings.append(words.Finding(node.name, partners, fate))
        return words.named(findings, took_s)


def _other(pair: pairs.Pair, agent: str) -> str:
    return pair[pair[0] == agent]


def _used_nccl(evidence: Evidence) -> bool:
    return any(group.backend == "nccl" for seen in evidence.ranks for group in seen.look.groups)


def _results(rounds: PairRounds, bad: list[Node]) -> list[PairResult]:
    """Those of the bad nodes first, and those that passed last."""
    agents = {node.agent for node in bad}
    judged = list(zip(rounds.trials, pairs.outcomes(rounds.trials), strict=True))
    judged.sort(key=lambda each: (agents.isdisjoint(each[0].pair), each[1] == PairResult.PASSED))
    return [
        PairResult(
            round=trial.round,
            nodes=[plain(rounds.nodes[agent].name) for agent in trial.pair],
            outcome=outcome,
            all_reduce_s=trial.all_reduce_s,
            reason=words.short(trial.reason),
        )
        for trial, outcome in judged[:_MAX_PAIRS_KEPT]
    ]


def _suspects(rounds: PairRounds) -> list[Node]:
    """With nobody named, the counters may still show a reader where to look."""
    judged = zip(rounds.trials, pairs.outcomes(rounds.trials), strict=True)
    agents = (agent for trial, outcome in judged if outcome != PairResult.PASSED for agent in trial.pair)
    return [rounds.nodes[agent] for agent in dict.fromkeys(agents)]


def _ports(nodes: list[Node]) -> list[InfinibandPort]:
    found = ((node, port) for node in nodes if node.pair_answer for port in node.pair_answer.ports)
    return [
        InfinibandPort(node=plain(node.name), name=port.name, state=port.state, rate=port.rate, errors=port.errors)
        for node, port in itertools.islice(found, _MAX_PORTS_KEPT)
    ]
