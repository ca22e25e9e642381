"""When to read the recorder for digests. Every rank works this out from the wall clock, as it does for its polls.

A read holds the GIL, so all ranks should read at once. They then also hold the same collectives. Each period is twice
the one before it, so a rank with a longer one still reads together with the others.
"""

from __future__ import annotations

SHORTEST_S = 1.5
USUAL_S = 24.0
_MOST_SHARE = 0.004  # Of the time. Only a recorder that was made larger, or a very slow machine, comes near it.


def period_s(age_s: float, read_s: float) -> float:
    """Most wrong collectives are wrong from the first step on, so a young job is read more often."""
    period = SHORTEST_S
    while period < USUAL_S and 4 * period <= age_s:
        period *= 2
    while period >= USUAL_S and read_s > _MOST_SHARE * period:
        period *= 2
    return period
