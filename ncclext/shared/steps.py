"""What `keep()` tells the monitor's thread about the script's steps."""

from __future__ import annotations

import itertools
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from nccl_supervisor.ncclext.shared.messages import ParameterSum


class SealedStep(NamedTuple):
    """A snapshot's id, and the time of its commit."""

    id: int
    begun_at: float  # Unix time, as in the Flight Recorder.


commit_times: deque[float] = deque(maxlen=32)
sealed: deque[SealedStep] = deque(maxlen=32)
parameter_sums: Callable[[int], list[ParameterSum]] | None = None  # Of a snapshot that is still in its buffer.


def mean_step_s() -> float:
    return (commit_times[-1] - commit_times[0]) / max(len(commit_times) - 1, 1)


def usual_step_s() -> float:
    """The median, which an evaluation or a checkpoint does not move."""
    spans = sorted(later - earlier for earlier, later in itertools.pairwise(commit_times.copy()))
    return spans[len(spans) // 2] if spans else 0.0
