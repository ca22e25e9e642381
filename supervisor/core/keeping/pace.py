"""Chooses the step of the next snapshot: as soon as its cost allows, and late enough for every rank to hear of it."""

from __future__ import annotations

import math
from collections.abc import Collection

from nccl_supervisor.proto.v1.keeping_pb2 import RankKeeping

COST_SHARE = 0.007  # Of training time. The rest of 1% is for what a rank cannot measure, such as shared caches.
_EVERY_STEP_SHARE = 0.009  # To skip every second step doubles what a fault costs, so that is put off a little longer.

# Each snapshot costs a message from every rank, so a large job takes fewer.
_LEAST_PERIOD_S = 0.05
_RANKS_PER_S = 4000

_LEAST_NOTICE_S = 0.02
_MOST_NOTICE_S = 5.0
_NOTICE_DECAY = 0.8


class Pace:
    """How long before its step an order must go out, and the steps from one snapshot to the next."""

    def __init__(self) -> None:
        self.every_steps = 0
        self._notice_s = _LEAST_NOTICE_S

    def note_answer(self, *, late: bool) -> None:
        notice_s = self._notice_s * (2 if late else _NOTICE_DECAY)
        self._notice_s = min(max(notice_s, _LEAST_NOTICE_S), _MOST_NOTICE_S)

    def next_step(self, ranks: Collection[RankKeeping], last_step: int | None) -> int:
        """`last_step` is that of the last snapshot, unless no rank has paid for it."""
        steps_per_s = 1 / seconds if (seconds := step_s(ranks)) else 0.0
        step = max(rank.step for rank in ranks)
        earliest = step + 1 + math.floor(self._notice_s * steps_per_s)
        if last_step is None or last_step > step:  # The script may have set its count back.
            return earliest
        chosen = max(earliest, last_step + math.ceil(_period_s(ranks) * steps_per_s))
        self.every_steps = chosen - last_step
        return chosen

    def is_too_far_off(self, ranks: Collection[RankKeeping], ordered_step: int) -> bool:
        """Steps have become slower since it was chosen."""
        steps_left = ordered_step - max(rank.step for rank in ranks)
        return (steps_left - 2) * step_s(ranks) > 2 * (_period_s(ranks) + self._notice_s)


def _period_s(ranks: Collection[RankKeeping]) -> float:
    is_cheap = cost_s(ranks) <= _EVERY_STEP_SHARE * step_s(ranks)
    return max(0.0 if is_cheap else cost_s(ranks) / COST_SHARE, _LEAST_PERIOD_S, len(ranks) / _RANKS_PER_S)


def cost_s(ranks: Collection[RankKeeping]) -> float:
    """The next collective passes the slowest rank's delay on to all."""
    return max((rank.cost_s for rank in ranks), default=0.0)


def step_s(ranks: Collection[RankKeeping]) -> float:
    return max((rank.step_s for rank in ranks), default=0.0)
