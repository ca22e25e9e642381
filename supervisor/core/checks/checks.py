"""Runs the checks of one attempt. What one of them finds becomes a verdict once a few ranks have given the details.

The finding is the proof. A rank that does not answer costs the verdict only some of its words.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from nccl_supervisor.proto.timeouts import QUESTION_S
from nccl_supervisor.proto.v1.checks_pb2 import Question, RankChecks
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.checks import not_finite
from nccl_supervisor.supervisor.core.checks.digests import Clash, DigestComparison
from nccl_supervisor.supervisor.core.checks.exchanges import ExchangeComparison
from nccl_supervisor.supervisor.core.checks.slowdown import SlowdownWatch
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.keeping.coordinator import Coordinator
from nccl_supervisor.supervisor.core.keeping.replicas import Drift

_OTHERS_TELL_WITHIN_S = 2.5  # Nodes report once a second.
_SCAN_EVERY_S = 0.25
_RANKS_SCANNED_PER_S = 16_000
_SAMPLE_STEPS_EVERY_S = 1.0
_RANKS_SAMPLED_PER_S = 6000
_MOST_SIDES_ASKED = 4
# Of NVML's reasons: a slowdown by the hardware, for heat, or by the power brake. A busy GPU is often at its power cap.
_FAULTY_THROTTLING = 0x8 | 0x20 | 0x40 | 0x80

Answers = Mapping[int, RankChecks]


@dataclass
class _Inquiry:
    """A question, and how its answers make a verdict."""

    question: Question
    conclude: Callable[[Answers], Verdict]
    deadline: float = math.inf  # Until it has been sent.
    answers: dict[int, RankChecks] = field(default_factory=dict)


@dataclass
class Step:
    """What the job is to do after one call of `Checks.step`."""

    questions: list[Question] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)


class Checks:
    """The comparisons, the questions under way, and which kinds have been found."""

    def __init__(self, observed: ObservedRanks, keeping: Coordinator, first_id: int) -> None:
        self._observed = observed
        self._keeping = keeping
        self._next_id = first_id
        self._digests = DigestComparison(len(observed.seen))
        self._exchanges = ExchangeComparison(len(observed.seen))
        self._asked_about_splits = False
        self._slowdown = SlowdownWatch()
        self._inquiries: dict[int, _Inquiry] = {}
        self._found: set[Incident.Kind.ValueType] = set()
        self._not_finite_since: float | None = None
        self._next_scan_at = self._next_sample_at = 0.0

    def hear(self, place: int, said: Sequence[RankChecks], now: float) -> None:
        for checks in said:
            if checks.rank not in self._observed.layout.ranks_of(place):
                continue
            if Incident.MISMATCH not in self._found:
                for digest in checks.digests:
                    self._digests.add(checks.rank, digest, now)
                    self._exchanges.add(checks.rank, digest)
            if (inquiry := self._inquiries.get(checks.answers)) and checks.rank in inquiry.question.ranks:
                inquiry.answers[checks.rank] = checks

    def step(self, now: float) -> Step:
        step = Step()
        if now >= self._next_scan_at:
            self._next_scan_at = now + max(_SCAN_EVERY_S, len(self._observed.seen) / _RANKS_SCANNED_PER_S)
            step.verdicts += self._scan(now, is_last=False)
            self._sample_steps(now)
        for key, inquiry in list(self._inquiries.items()):
            if inquiry.deadline == math.inf:
                inquiry.deadline = now + QUESTION_S
                step.questions.append(inquiry.question)
            elif now >= inquiry.deadline or len(inquiry.answers) == len(inquiry.question.ranks):
                step.verdicts.append(inquiry.conclude(self._inquiries.pop(key).answers))
        return step

    def close(self, now: float) -> list[Verdict]:
        """The attempt is over, so nothing more will be heard."""
        self._keeping.compare_last_snapshot()
        verdicts = self._scan(now, is_last=True)
        inquiries, self._inquiries = self._inquiries.values(), {}
        return [*verdicts, *(inquiry.conclude(inquiry.answers) for inquiry in inquiries)]

    def _scan(self, now: float, *, is_last: bool) -> list[Verdict]:
        if (clash := self._digests.clash) and Incident.MISMATCH not in self._found:
            sides = clash.sides
            if is_last or sum(map(len, sides)) == len(clash.members) or now - clash.found_at >= _OTHERS_TELL_WITHIN_S:
                self._found.add(Incident.MISMATCH)
                place = Question.Place(backend=clash.group.backend, group=clash.group.name, seq=clash.seq)
                self._ask(Question(collective=place), _firsts(sides), lambda heard: _wrong_call(clash, sides, heard))
        if (unequal := self._exchanges.found) and not self._asked_about_splits:
            self._asked_about_splits = True
            place = Question.Place(backend=unequal.group.backend, group=unequal.group.name, seq=unequal.entry.seq)
            self._ask(
                Question(collective=place), [unequal.transfers[0].sender], lambda heard: _unequal_splits(unequal, heard)
            )
        if (drift := self._keeping.replicas.drift) and Incident.DIVERGENCE not in self._found:
            self._found.add(Incident.DIVERGENCE)
            asked = _firsts(next(iter(drift.sides.values())))[:2]
            self._ask(Question(parameters_of=drift.snapshot), asked, lambda heard: self._divergence(drift, heard))
        return [] if Incident.NUMERIC in self._found else self._find_not_finite(now, is_last=is_last)

    def _find_not_finite(self, now: float, *, is_last: bool) -> list[Verdict]:
        ranks, world_size = self._keeping.ranks, len(self._observed.seen)
        if not (findings := {number: own.not_finite for number, own in ranks.items() if own.HasField("not_finite")}):
            return []
        self._not_finite_since = now if self._not_finite_since is None else self._not_finite_since
        if len(findings) < world_size and now - self._not_finite_since < _OTHERS_TELL_WITHIN_S and not is_last:
            return []
        self._found.add(Incident.NUMERIC)
        return [not_finite.verdict(findings, world_size, self._keeping.last_finite_step(findings.values()))]

    def _divergence(self, drift: Drift, answers: Answers) -> Verdict:
        replicas, sides = next(iter(drift.sides.items()))
        usual, odd = (answers.get(side[0], RankChecks()).parameters for side in sides[:2])
        sums = {each.name: each.sum for each in usual if each.replicas == replicas}
        names = [each.name for each in odd if each.replicas == replicas and sums.get(each.name, each.sum) != each.sum]
        ranks = sorted({rank for each in drift.sides.values() for rank in _minority(each)})
        clean = self._keeping.replicas
        reason = reasons.Divergence(clean.clean_step, drift.step, sides, names, len(sums), clean.clean_snapshot)
        return Verdict(Incident.DIVERGENCE, ranks, reason)

    def _sample_steps(self, now: float) -> None:
        ranks = self._observed
        if now < self._next_sample_at or not self._keeping.is_in_use or ranks.slowed_by_standbys or ranks.lost_at:
            return
        self._next_sample_at = now + max(_SAMPLE_STEPS_EVERY_S, len(ranks.seen) / _RANKS_SAMPLED_PER_S)
        if slowed := self._slowdown.add(self._keeping.step, [seen.heartbeat for seen in ranks.seen.values()], now):
            self._ask(Question(gpus=True), slowed.late or list(ranks.seen), lambda heard: _slowdown(slowed, heard))

    def _ask(self, question: Question, ranks: Sequence[int], conclude: Callable[[Answers], Verdict]) -> None:
        question.id, self._next_id = self._next_id, self._next_id + 1
        question.ranks.extend(ranks)
        self._inquiries[question.id] = _Inquiry(question, conclude)


def _firsts(sides: Sequence[Sequence[int]]) -> list[int]:
    return [side[0] for side in sides[:_MOST_SIDES_ASKED]]


def _minority(sides: Sequence[Sequence[int]]) -> list[int]:
    """On a tie, all of them."""
    return sorted(rank for side in (sides if len(sides[0]) == len(sides[1]) else sides[1:]) for rank in side)


def _wrong_call(clash: Clash, sides: list[list[int]], answers: Answers) -> Verdict:
    recalled = {rank: each.recalled for rank, each in answers.items() if each.HasField("recalled")}
    doubted = any(each.may_be_misnumbered for each in answers.values())
    reason = reasons.WrongCall(clash.group, clash.members, clash.seq, sides, recalled, clash.clean_snapshot, doubted)
    return Verdict(Incident.MISMATCH, _minority(sides), reason, proved=not doubted)


def _unequal_splits(unequal: reasons.UnequalSplits, answers: Answers) -> Verdict:
    """It is only reported, since a script may leave room for more than it is sent."""
    first = unequal.transfers[0]
    unequal.entry.site.CopyFrom(answers.get(first.sender, RankChecks()).recalled.collective.site)
    return Verdict(Incident.MISMATCH, sorted({first.sender, first.receiver}), unequal, proved=False)


def _slowdown(slowed: reasons.Slowdown, answers: Answers) -> Verdict:
    """It names no rank if all are as slow as each other. Longer sequences do that too."""
    gpus = {rank: list(each.gpus) for rank, each in sorted(answers.items()) if each.gpus}
    throttled = [rank for rank, own in gpus.items() if any(gpu.throttle_reasons & _FAULTY_THROTTLING for gpu in own)]
    return Verdict(Incident.SLOWDOWN, slowed.late or throttled, dataclasses.replace(slowed, gpus=gpus))
