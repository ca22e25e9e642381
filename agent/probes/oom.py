"""Evidence that the kernel killed a worker for want of memory. A SIGKILL alone is none."""

from __future__ import annotations

import contextlib
import os
import re
from pathlib import Path

_OOM_KILLS = re.compile(r"^oom_kill (\d+)$", re.MULTILINE)


class OomDetector:
    def __init__(self) -> None:
        self._counter = _counter_file()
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
        with contextlib.suppress(OSError):
            if self._counter and (found := _OOM_KILLS.search(self._counter.read_text())):
                return int(found[1])
        return 0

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


def _counter_file() -> Path | None:
    candidates = []
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            # In a container the path may be the host's, while the mount shows our own cgroup at its root.
            if "memory" in controllers.split(","):
                candidates += [Path(f"/sys/fs/cgroup/memory{each}/memory.oom_control") for each in (path, "")]
            elif not controllers:
                candidates += [Path(f"/sys/fs/cgroup{each}/memory.events") for each in (path, "")]
    return next((candidate for candidate in candidates if os.path.exists(candidate)), None)
