"""When to look at a job in which no group moves and nobody waits, to learn whether it works.

Most such jobs compile, evaluate or replay a CUDA graph, and may do so for days. So they get two looks now and then,
which is what it takes to measure their activity. Only one that proves blocked is looked at every second.
"""

from __future__ import annotations

from nccl_supervisor.proto.v1.observation_pb2 import Heartbeat
from nccl_supervisor.supervisor.core.diagnosis.diagnose import Diagnosis
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.observed_ranks import ObservedRanks
from nccl_supervisor.supervisor.core.rules import stall

_PROBES_PER_TIMEOUT = 4
_SHORTEST_PERIOD_S = 2.0
_LOOKS_TO_MEASURE = 3


class StallProbes:
    """When the next probe is due, and whether the last one found every rank blocked."""

    def __init__(self, limits: Limits) -> None:
        self.found_blocked = False
        self._period_s = max(limits.report_s / _PROBES_PER_TIMEOUT, _SHORTEST_PERIOD_S)
        self._due_at = 0.0
        self._unmeasured = 0  # Rounds in a row.

    def is_due(self, ranks: ObservedRanks, now: float) -> bool:
        if now < self._due_at or not ranks.running:
            return False
        running = (ranks.seen[rank] for rank in ranks.running)
        return all(
            seen.heartbeat.phase == Heartbeat.TRAINING
            and (seen.heartbeat.still_s >= self._period_s or seen.silent)
            and not (seen.paused or seen.heartbeat.in_debugger)
            for seen in running
        )

    def learn(self, diagnosis: Diagnosis, now: float) -> None:
        ages = {stall.blocked_s(view) for view in diagnosis.snapshot.alive if view.look or view.seen.silent}
        self._unmeasured = self._unmeasured + 1 if None in ages and 0 not in ages else 0
        self.found_blocked = bool(ages) and all(ages)
        if not self.found_blocked and not 0 < self._unmeasured < _LOOKS_TO_MEASURE:
            self._due_at, self._unmeasured = now + self._period_s, 0
        else:
            self._due_at = now
