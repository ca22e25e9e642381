"""An attempt that ends without a fault first takes one more snapshot, so that no step is done twice."""

from __future__ import annotations

from nccl_supervisor.proto import timeouts
from nccl_supervisor.proto.v1.keeping_pb2 import RankKeeping
from nccl_supervisor.supervisor.core.keeping import pace
from nccl_supervisor.supervisor.core.keeping.coordinator import Coordinator

_LEAST_PATIENCE_S = 60.0
_PATIENCE_STEPS = 5
_STEPS_NEEDED = 2


def is_awaited_before_stop(attempt: Coordinator, now: float) -> bool:
    """A scheduler's grace time is running. Where steps are too long for this, each of them is kept anyway."""
    ranks, limit_s = attempt.ranks.values(), timeouts.LAST_SNAPSHOT_S
    is_quick = 0 < _STEPS_NEEDED * pace.step_s(ranks) < limit_s and all(rank.since_commit_s < limit_s for rank in ranks)
    return is_quick and _is_awaited(attempt, limit_s, now)


def is_awaited_before_move(attempt: Coordinator, now: float) -> bool:
    """Nothing presses, but a script may be in a long evaluation."""
    return _is_awaited(attempt, max(_LEAST_PATIENCE_S, _PATIENCE_STEPS * pace.step_s(attempt.ranks.values())), now)


def _is_awaited(attempt: Coordinator, limit_s: float, now: float) -> bool:
    is_off = attempt.counts_differ or any(rank.stage == RankKeeping.OFF for rank in attempt.ranks.values())
    if not attempt.is_in_use or is_off or attempt.has_last:
        return False
    attempt.want_last(now)
    return attempt.last_wanted_at is not None and now - attempt.last_wanted_at < limit_s
