"""Which nodes to look at. In a large job, a look at all of them every second would cost more than the job's reports.

So a round goes to the nodes of the suspects, which are the ranks that do not wait, to those that the last diagnosis
was about, and to a few others. Only if that explains nothing does a round go to all.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable

from nccl_supervisor.supervisor.core.diagnosis.diagnose import Diagnosis
from nccl_supervisor.supervisor.core.diagnosis.reasons import Standstill
from nccl_supervisor.supervisor.core.layout import Layout

SAMPLE_NODES = 16
_ALL_NODES_UP_TO = 4 * SAMPLE_NODES
_ALL_AGAIN_AFTER_S = 5.0
# A sample that explains one wait may hide another.
_ALL_AT_LEAST_EVERY_S = 120.0


class Sampler:
    """The nodes that the last diagnosis was about, and when a round last went to all."""

    def __init__(self, layout: Layout) -> None:
        self._all = set(range(layout.nodes))
        self._places = layout.places
        self._involved: set[int] = set()
        self._unexplained = 0  # Rounds in a row. The first may come before most ranks have begun to wait.
        self._all_at = -math.inf
        self._explained_since = math.inf

    def choose(self, waiting: set[int], running: set[int], now: float, *, failed: Iterable[int] = ()) -> set[int]:
        if len(self._all) <= _ALL_NODES_UP_TO:
            return set(self._all)
        unexplained = self._unexplained >= 2 and now - self._all_at >= _ALL_AGAIN_AFTER_S
        if waiting and (unexplained or now - max(self._all_at, self._explained_since) >= _ALL_AT_LEAST_EVERY_S):
            self._all_at = now
            return set(self._all)
        return self._involved | self._some(failed) | self._some(running - waiting) | self._some(waiting)

    def learn(self, diagnosis: Diagnosis, now: float) -> None:
        waits = diagnosis.waits
        countdowns = [each for each in diagnosis.countdowns if not isinstance(each.reason, Standstill)]
        explained = not waits.all or countdowns or diagnosis.verdict
        self._unexplained = 0 if explained else self._unexplained + 1
        self._explained_since = min(self._explained_since, now) if countdowns else math.inf
        at_the_end = [wait for wait in waits.all if wait.awaited - waits.of.keys()][:SAMPLE_NODES]
        ends = [rank for wait in at_the_end for rank in sorted(wait.awaited - waits.of.keys())]
        self._involved = self._some(ends) | self._some(wait.waiters[0] for wait in at_the_end)
        if (diagnosis.verdict or countdowns) and not at_the_end:
            self._involved = set(self._all)  # A mismatch, a deadlock or the network: every rank's look is needed.

    def _some(self, ranks: Iterable[int]) -> set[int]:
        return set(itertools.islice(dict.fromkeys(self._places[rank] for rank in ranks), SAMPLE_NODES))
