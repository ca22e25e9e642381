"""Spreads passes over a large buffer across this rank's share of the cores.

Launchers give a rank one thread, with which a pass takes longer than a step. `torch.set_num_threads` would change that
for the script too, and with it the order of its sums. OpenMP's own setting holds for the calling thread alone.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Iterator

import torch

_BYTES_PER_THREAD = 1 << 26
_MOST_BESIDE_TRAINING = 8
_MOST_WHILE_TRAINING_WAITS = 16
_PAUSE_SOFTLY = 1


@contextlib.contextmanager
def spread(size: int, *, beside_training: bool) -> Iterator[None]:
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    share = len(os.sched_getaffinity(0)) // max(int(ranks) if ranks.isdecimal() else 1, 1)
    most = min(share // 2, _MOST_BESIDE_TRAINING) if beside_training else min(share, _MOST_WHILE_TRAINING_WAITS)
    before = torch.get_num_threads()  # The first call on a thread applies torch's own setting.
    openmp = ctypes.CDLL(torch._C.__file__)
    if not hasattr(openmp, "omp_pause_resource_all"):
        yield
        return
    count = max(min(most, size // _BYTES_PER_THREAD), 1)
    openmp.omp_set_num_threads(count)
    try:
        yield
    finally:
        openmp.omp_set_num_threads(before)
        if count > 1 and not beside_training:
            openmp.omp_pause_resource_all(_PAUSE_SOFTLY)  # A child that this thread forks would wait for the pool.
