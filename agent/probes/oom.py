"""Evidence that the kernel killed a worker for want of memory. A SIGKILL alone is none."""

from __future__ import annotations

import contextlib
import os
import re

from nccl_supervisor.ncclext.shared import cgroups


class OomDetector:
    """The recent counts of out-of-memory kills in our cgroup, and the pids that the kernel's log has named."""

    def __init__(self) -> None:
        self._cgroup = _own_cgroup()
        self._recent = [self._kills()] * 2
        self._kernel_log: int | None = None
        with contextlib.suppress(OSError):  # Most machines let only root read it.
            self._kernel_log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            os.lseek(self._kernel_log, 0, os.SEEK_END)
        self._killed: set[int] = set()

    def tick(self) -> None:
        """Call about once a second, so that an old kill in the cgroup does not explain a new death."""
        self._recent = [*self._recent[-9:], self._kills()]

    def evidence(self, pid: int) -> str:
        self._read_kernel_log()
        if pid in self._killed:
            return "the kernel's log names it"
        return "its cgroup counted an out-of-memory kill" if self._kills() > self._recent[0] else ""

    def _kills(self) -> int:
        return (self._cgroup.oom_kills() or 0) if self._cgroup else 0

    def _read_kernel_log(self) -> None:
        while self._kernel_log is not None:
            try:
                record = os.read(self._kernel_log, 8192)
            except BrokenPipeError:  # Records were overwritten; the next read goes on after them.
                continue
            except OSError:
                return
            if not record:
                return
            self._killed.update(int(pid) for pid in re.findall(rb"ut of memory.*Killed process (\d+)", record))


def _own_cgroup() -> cgroups.Cgroup | None:
    # In a container the path may be the host's, while the mount shows our own cgroup at its root.
    # The levels between them would count other jobs' kills.
    candidates = (cgroup for levels in cgroups.hierarchies() for cgroup in (levels[0], levels[-1]))
    return next((cgroup for cgroup in candidates if cgroup.oom_kills() is not None), None)
