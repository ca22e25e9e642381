"""Whether loading standbys keep a rank off the CPU. If so, its being late says nothing about the rank."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from pathlib import Path

_SHARE = 0.15  # Of the time. Too little to make a straggler.


class CpuContention:
    """How long each process had waited for a core, as of the last call."""

    def __init__(self, proc: Path = Path("/proc")) -> None:
        self._proc = proc
        self._queued_s: dict[int, float] = {}
        self._measured_at = 0.0

    def since_last_call(self, workers: Sequence[int], now: float) -> bool:
        """Whether one of these processes, or a child such as a DataLoader's, has waited much for a core."""
        before, self._queued_s = self._queued_s, {}
        limit_s, self._measured_at = _SHARE * (now - self._measured_at), now
        if not workers:
            return False
        for pid in (pid for worker in workers for pid in (worker, *self._children(worker))):
            with contextlib.suppress(OSError, ValueError):
                ran_ns, queued_ns, _ = map(int, (self._proc / f"{pid}/schedstat").read_text().split())
                if ran_ns:  # Some kernels keep no account.
                    self._queued_s[pid] = queued_ns / 1e9
        if not self._queued_s:
            return 2 * len(workers) > len(os.sched_getaffinity(0))  # Each has a standby.
        return any(queued_s - before.get(pid, queued_s) > limit_s for pid, queued_s in self._queued_s.items())

    def _children(self, pid: int) -> list[int]:
        """Only those of the main thread, which takes one read. `procfs.children` reads all of /proc."""
        with contextlib.suppress(OSError):
            return list(map(int, (self._proc / f"{pid}/task/{pid}/children").read_text().split()))
        return []
