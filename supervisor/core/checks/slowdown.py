"""`slowdown`: the steps of a script that calls keep() stay a third longer than they were.

Each sample is a worker's median of its last steps, so an evaluation or a checkpoint is in none of them.
"""

from __future__ import annotations

import math
import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from nccl_supervisor.proto.v1.observation_pb2 import Heartbeat
from nccl_supervisor.supervisor.core.diagnosis.reasons import Slowdown
from nccl_supervisor.supervisor.core.diagnosis.straggler import POLLS_PER_SLICE

_SLOWER = 4 / 3
_BACK_TO_USUAL = 1.2
_STAYS_S = 15.0
_DOUBT_ENDS_S = 23.0
_MEDIAN_STEPS = 32
_LEAST_PAST_SAMPLES = 3
_LEAST_PAST_STEPS = 12
_PAST_SAMPLES = 600
_SIGMAS = 3.0


@dataclass(frozen=True)
class _Totals:
    """Each rank's running times, at one step."""

    step: int
    at: float
    watched_s: Sequence[float]
    in_collective_s: Sequence[float]

    def shares_since(self, earlier: _Totals) -> list[float]:
        columns = self.in_collective_s, earlier.in_collective_s, self.watched_s, earlier.watched_s
        return [min(max((a - b) / max(c - d, 1e-9), 0.0), 1.0) for a, b, c, d in zip(*columns, strict=True)]


class SlowdownWatch:
    """The step times of the past, those since they rose, and the ranks' totals at a few moments."""

    def __init__(self) -> None:
        self._step = 0
        self._past: deque[float] = deque(maxlen=_PAST_SAMPLES)
        self._slow: list[float] = []
        self._first: _Totals | None = None
        self._before: deque[_Totals] = deque(maxlen=3)  # The median rises only when half of its steps are slow.
        self._rose: _Totals | None = None

    def add(self, step: int, heartbeats: Sequence[Heartbeat], now: float) -> Slowdown | None:
        """Called about once a second, with every rank's latest heartbeat."""
        if step == self._step or not (times := [beat.usual_step_s for beat in heartbeats if beat.usual_step_s]):
            return None
        self._step, step_s = step, statistics.median(times)
        totals = _Totals(step, now, [b.watched_s for b in heartbeats], [b.in_collective_s for b in heartbeats])
        if self._first is None or step < self._first.step:
            self._begin_again(totals, [step_s])
            return None
        knows_past = len(self._past) >= _LEAST_PAST_SAMPLES and step - self._first.step >= _LEAST_PAST_STEPS
        is_slow = step_s >= statistics.median(self._past) * (_BACK_TO_USUAL if self._rose else _SLOWER)
        if knows_past and self._before and is_slow:
            self._rose = self._rose or totals
            self._slow.append(step_s)
            return self._judge(self._first, self._rose, totals)
        self._past.extend([*self._slow, step_s])
        self._slow, self._rose = [], None
        if not self._before or step - self._before[-1].step >= _MEDIAN_STEPS // 2:
            self._before.append(totals)
        return None

    def _begin_again(self, totals: _Totals, past: Sequence[float]) -> None:
        self._past = deque(past, maxlen=_PAST_SAMPLES)
        self._first, self._slow, self._rose = totals, [], None
        self._before.clear()

    def _judge(self, first: _Totals, rose: _Totals, last: _Totals) -> Slowdown | None:
        span_s, usual_s, slow_s = last.at - rose.at, statistics.median(self._past), statistics.median(self._slow)
        if span_s < _STAYS_S or last.step - rose.step < _MEDIAN_STEPS:
            return None
        if slow_s < _SLOWER * usual_s:
            self._past.extend(self._slow)
            self._slow, self._rose = [], None
            return None
        clear = [each for each in self._before if rose.step - each.step >= _MEDIAN_STEPS // 2]
        before = clear[-1] if clear else self._before[0]
        shares = before.shares_since(first), last.shares_since(rose)
        late, doubtful = _late_ranks(*shares, before.at - first.at, span_s, usual_s / slow_s)
        if doubtful and not late and span_s < _DOUBT_ENDS_S:
            return None
        self._begin_again(last, self._slow)
        return Slowdown(usual_s, slow_s, rose.step, late, statistics.median_high(shares[0]), max(shares[1]))


def _late_ranks(
    before: Sequence[float], since: Sequence[float], before_s: float, since_s: float, ratio: float
) -> tuple[list[int], bool]:
    """The others spend the added time in collectives, and a late rank does not. Also whether some may be late."""

    def variance(rank: int) -> float:
        """Shares are sampled."""
        spans = (since[rank], since_s, 1.0), (before[rank], before_s, ratio)
        return sum(weight**2 * share * (1 - share) / (POLLS_PER_SLICE * span_s) for share, span_s, weight in spans)

    added = [now - ratio * then for now, then in zip(since, before, strict=True)]
    typical = sorted(range(len(added)), key=added.__getitem__)[len(added) * 3 // 4]
    gaps = {rank: gap for rank, own in enumerate(added) if (gap := added[typical] - own) >= (1 - ratio) / 2}
    late = [rank for rank, gap in gaps.items() if gap >= _SIGMAS * math.sqrt(variance(rank) + variance(typical))]
    return late, bool(gaps)
