"""What `keep()` tells the monitor's thread about the script's steps."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple


class SealedStep(NamedTuple):
    """A snapshot, with the checksum of each parameter that other ranks should hold too."""

    id: int
    begun_at: float  # Unix time, as in the Flight Recorder.
    sums: Sequence[tuple[int, str, int]]  # The fields of a ParameterSum.


commit_times: deque[float] = deque(maxlen=32)
sealed: deque[SealedStep] = deque(maxlen=32)  # A question about one may come many snapshots later.


def mean_step_s() -> float:
    return (commit_times[-1] - commit_times[0]) / max(len(commit_times) - 1, 1)


def usual_step_s() -> float:
    """The median, which an evaluation or a checkpoint does not move."""
    spans = sorted(later - earlier for earlier, later in itertools.pairwise(commit_times.copy()))
    return spans[len(spans) // 2] if spans else 0.0
