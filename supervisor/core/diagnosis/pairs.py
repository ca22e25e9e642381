"""Which nodes meet in a pair check, and which node the results point to.

A pair that does badly has two suspects, so one result never names a node. A node is bad if it did badly with two
partners and well with none, and one of those partners did well with somebody else.

A round is made of turns, and a node is in at most one pair of a turn. The first round has one turn, and the second at
most two. Nodes are known here by their agents' ids.
"""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from nccl_supervisor.proto.v1.pair_check_pb2 import PairResult

FEWEST_NODES = 3
_SLOW_FACTOR = 5
_SLOW_FROM_S = 0.1  # Below this, a busy core or a longer path can explain any ratio.

Pair = tuple[str, str]  # The first hosts the store.
Turn = list[Pair]


@dataclass(frozen=True)
class Trial:
    """What came of one pair. With neither a time nor `failed`, it was not tested."""

    round: int
    pair: Pair
    all_reduce_s: float | None = None
    failed: bool = False
    reason: str = ""


class Doubt(enum.Enum):
    """Why no node is named."""

    NO_PAIRS = enum.auto()
    ALL_PASSED = enum.auto()
    ALL_FAILED = enum.auto()
    TOO_MANY_FAILED = enum.auto()
    SOME_NOT_TESTED = enum.auto()
    NO_NODE_TWICE = enum.auto()


def first_round(nodes: Sequence[str]) -> Turn:
    """Of an odd number the last sits out, so the spares should come last."""
    return list(zip(nodes[::2], nodes[1::2], strict=False))


def second_round(nodes: Sequence[str], spares: Collection[str], trials: Sequence[Trial]) -> list[Turn]:
    """For the `nodes` that can still take part. It is empty if it could name nobody."""
    if len(trials) == 1:  # Even a pair that passed may be slow. Only the other two pairs of the three can show that.
        first, second = trials[0].pair
        third = [node for node in nodes if node not in (first, second)]
        return [[(second, third[0])], [(third[0], first)]] if len(nodes) == FEWEST_NODES else []
    good, did_badly_with = _standing(trials)
    partners = [node for node in nodes if node in good]
    # A member that sat out, or whose partner dropped out, needs two partners. So it is in both turns.
    untried = [node for node in nodes if node not in good and node not in did_badly_with and node not in spares]
    suspects = untried + [node for node in nodes if node in did_badly_with]
    now, later = suspects[: len(partners)], untried + suspects[len(partners) :]
    if len(later) > len(partners) or len(partners) < 2:
        return []
    # The partner hosts the store, so a suspect whose address is wrong does not fail twice for that.
    turns = [list(zip(partners, now, strict=False)), list(zip(reversed(partners), later, strict=False))]
    return [turn for turn in turns if turn]


def outcomes(trials: Sequence[Trial]) -> list[PairResult.Outcome.ValueType]:
    times = sorted(trial.all_reduce_s for trial in trials if trial.all_reduce_s is not None)
    # Not the median: of three nodes, one slow node is in two of the three pairs.
    slow_s = max(_SLOW_FACTOR * times[len(times) // 4], _SLOW_FROM_S) if times else 0.0

    def outcome(trial: Trial) -> PairResult.Outcome.ValueType:
        if trial.all_reduce_s is None:
            return PairResult.FAILED if trial.failed else PairResult.NOT_TESTED
        return PairResult.SLOW if trial.all_reduce_s >= slow_s else PairResult.PASSED

    return list(map(outcome, trials))


def good_nodes(trials: Sequence[Trial]) -> set[str]:
    return _standing(trials)[0]


def bad_nodes(trials: Sequence[Trial]) -> list[str] | Doubt:
    if not trials:
        return Doubt.NO_PAIRS
    good, did_badly_with = _standing(trials)
    bad = [node for node, others in did_badly_with.items() if len(others) > 1 and others & good and node not in good]
    if bad and len(bad) < len(good):
        return bad
    seen = set(outcomes(trials))
    if seen in ({PairResult.PASSED}, {PairResult.FAILED}):
        return Doubt.ALL_PASSED if good else Doubt.ALL_FAILED
    if bad or (good and len(did_badly_with.keys() - good) > 2 * len(good)):
        return Doubt.TOO_MANY_FAILED
    return Doubt.SOME_NOT_TESTED if PairResult.NOT_TESTED in seen else Doubt.NO_NODE_TWICE


def _standing(trials: Sequence[Trial]) -> tuple[set[str], dict[str, set[str]]]:
    """The nodes that have done well, and for each node that has done badly, with whom."""
    good: set[str] = set()
    did_badly_with: dict[str, set[str]] = defaultdict(set)
    for trial, outcome in zip(trials, outcomes(trials), strict=True):
        first, second = trial.pair
        if outcome == PairResult.PASSED:
            good.update(trial.pair)
        elif outcome != PairResult.NOT_TESTED:
            did_badly_with[first].add(second)
            did_badly_with[second].add(first)
    return good, did_badly_with
