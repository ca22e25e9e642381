"""`straggler`: one rank keeps the others waiting, step after step. It is reported once and never acted on.

Time is cut into slices that last a second or more and hold two collectives or more. Every slice weighs the same,
so one long pause, such as a checkpoint, is one slice and cannot make a straggler.
"""

from __future__ import annotations

import heapq
import math
import statistics
from collections import deque
from dataclasses import dataclass

from nccl_supervisor.proto.v1.observation_pb2 import Heartbeat
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.reasons import Straggler
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict

_SLICE_S = 0.9
_SLICE_COLLECTIVES = 2
_WINDOWS = (5, 8, 15, 60)  # In slices. A plain straggler shows in the first, a slight one in the last.
POLLS_PER_SLICE = 10
_MIN_GAP = 0.2
_SIGMAS = 4.8  # Shares are sampled, and a job has a million windows a fortnight.


@dataclass(frozen=True)
class _Totals:
    """Sums from the attempt's start up to the end of a slice, by rank."""

    shares: list[float]
    watched_s: list[float]
    in_collective_s: list[float]
    collectives: list[int]


class StragglerWatch:
    """The totals at the end of each recent slice, and the ranks that have been reported."""

    def __init__(self) -> None:
        self._totals: deque[_Totals] = deque(maxlen=_WINDOWS[-1] + 1)
        self._reported: set[int] = set()

    def forget(self) -> None:
        """What was seen so far says nothing of the ranks."""
        self._totals.clear()

    def add(self, heartbeats: list[Heartbeat]) -> Verdict | None:
        """Takes every rank's latest heartbeat, in order."""
        if len(heartbeats) < 2 or not all(beat.phase == Heartbeat.TRAINING and beat.collectives for beat in heartbeats):
            self._totals.clear()
            return None
        if not self._close_slice(heartbeats):
            return None
        for slices in _WINDOWS:
            if slices < len(self._totals) and (verdict := self._judge(slices)):
                return verdict
        return None

    def _close_slice(self, heartbeats: list[Heartbeat]) -> bool:
        watched = [beat.watched_s for beat in heartbeats]
        waited = [beat.in_collective_s for beat in heartbeats]
        counts = [beat.collectives for beat in heartbeats]
        shares = [0.0] * len(heartbeats)
        if self._totals:
            last = self._totals[-1]
            spans = _minus(watched, last.watched_s)
            issued = min(now - then for now, then in zip(counts, last.collectives, strict=True))
            if issued < 0:  # A new group counts from the start.
                self._totals.clear()
            elif max(spans) < _SLICE_S or min(spans) <= 0 or issued < _SLICE_COLLECTIVES:
                return False
            else:
                waits = _minus(waited, last.in_collective_s)
                shares = [total + wait / span for total, wait, span in zip(last.shares, waits, spans, strict=True)]
        self._totals.append(_Totals(shares, watched, waited, counts))
        return True

    def _judge(self, slices: int) -> Verdict | None:
        first, last = self._totals[-1 - slices], self._totals[-1]
        shares = [total / slices for total in _minus(last.shares, first.shares)]
        rank, runner_up = heapq.nsmallest(2, range(len(shares)), key=shares.__getitem__)
        # Ranks are sampled at the same instants. The gap is noisiest if they take turns to wait.
        noise = math.sqrt(1 / (slices * POLLS_PER_SLICE))
        if shares[runner_up] - shares[rank] < max(_MIN_GAP, _SIGMAS * noise) or rank in self._reported:
            return None
        self._reported.add(rank)
        waits, span_s = (
            _minus(last.in_collective_s, first.in_collective_s),
            max(_minus(last.watched_s, first.watched_s)),
        )
        own_s = waits.pop(rank)
        return Verdict(Incident.STRAGGLER, [rank], Straggler(span_s, own_s, statistics.median(waits)))


def _minus(later: list[float], earlier: list[float]) -> list[float]:
    return [now - then for now, then in zip(later, earlier, strict=True)]
