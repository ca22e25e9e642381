"""When we will act on a wait. Where that depends on something that is not known yet, both limits are kept."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection
from typing import NamedTuple

# Activity is first measured about 2 s into a wait. Work before that is only the end of the last step.
_FIRST_MEASURED_S = 3.0


class Condition(enum.Enum):
    """What must hold for us to act at the earliest time."""

    NONE = enum.auto()
    PROVES_IDLE = enum.auto()  # The rank's activity is not measured yet.
    STAYS_IDLE = enum.auto()  # It has worked during this wait, so it may be one that wakes to poll.
    AT_NEW_LINE = enum.auto()  # Its line is not known yet, and that of the last hang would get the busy timeout.
    OTHERS_ARRIVE = enum.auto()  # Ranks that are still on their way decide which side of a deadlock is at fault.
    TORCH_TIMES_OUT = enum.auto()  # PyTorch's own timeout comes before ours.


class TimeLeft(NamedTuple):  # Not a frozen dataclass, which is slower to make: there may be one for every rank.
    """The time until a verdict, and the range to show for it. Each is infinite if there is no such limit."""

    seconds: float  # On the evidence so far. A rule acts when this reaches 0.
    earliest_s: float
    latest_s: float
    condition: Condition = Condition.NONE
    rank: int | None = None  # The one that the condition is about, or None for a whole collective.

    @property
    def is_running(self) -> bool:
        return self.earliest_s < math.inf


def exactly(seconds: float) -> TimeLeft:
    return TimeLeft(seconds, seconds, seconds)


def idle_or_busy(
    waited_s: float, idle_s: float | None, rank: int | None, *, idle_limit_s: float, busy_limit_s: float
) -> TimeLeft:
    """`waited_s` is the part of the wait that counts. `idle_s` is 0 for work, and None if it is not measured yet."""
    busy_left_s = busy_limit_s - waited_s
    if idle_s is None:
        return TimeLeft(
            busy_left_s, min(idle_limit_s - waited_s, busy_left_s), busy_left_s, Condition.PROVES_IDLE, rank
        )
    if not idle_s:
        return exactly(busy_left_s)
    left_s = min(idle_limit_s - min(waited_s, idle_s), busy_left_s)
    if waited_s - idle_s > _FIRST_MEASURED_S:
        return TimeLeft(left_s, left_s, busy_left_s, Condition.STAYS_IDLE, rank)
    return exactly(left_s)


def first_of(times: Collection[TimeLeft]) -> TimeLeft:
    """Until any of them runs out."""
    first = min(times, key=lambda each: each.earliest_s)
    return first._replace(seconds=min(each.seconds for each in times), latest_s=min(each.latest_s for each in times))


def last_of(times: Collection[TimeLeft]) -> TimeLeft:
    """Until all of them have run out."""
    last = max(times, key=lambda each: each.latest_s)
    return last._replace(seconds=max(each.seconds for each in times), earliest_s=max(each.earliest_s for each in times))
