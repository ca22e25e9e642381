"""Reads the memory controller of this process's cgroups, in version 1 and version 2."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

_MOUNT = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")


class _Names(NamedTuple):
    """What one version calls its files, and the key in memory.stat of the cache that the kernel would drop first."""

    limit: str
    use: str
    events: str
    cache: str


_V1 = _Names("memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control", "total_inactive_file")
_V2 = _Names("memory.max", "memory.current", "memory.events", "inactive_file")


@dataclass(frozen=True)
class Cgroup:
    """The folder of one cgroup, which need not exist. A number is None if it cannot be read."""

    folder: Path
    names: _Names

    def limit_bytes(self) -> int | None:
        return self._number(self.names.limit)

    def used_bytes(self) -> int | None:
        """Without the cache. The kernel is slow to add this up."""
        used, cache = self._number(self.names.use), self._number("memory.stat", self.names.cache)
        return None if used is None or cache is None else used - cache

    def oom_kills(self) -> int | None:
        return self._number(self.names.events, "oom_kill")

    def _number(self, file: str, key: str = "") -> int | None:
        with contextlib.suppress(OSError, ValueError, KeyError):  # No such level, or "max" for no limit.
            text = (self.folder / file).read_text()
            return int(dict(line.split() for line in text.splitlines())[key] if key else text)
        return None


def hierarchies() -> list[list[Cgroup]]:
    """For each hierarchy that may control memory: our own cgroup, and then those above it, up to the mount's root."""
    found = []
    with contextlib.suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in _MEMBERSHIP.read_text().splitlines()):
            if not controllers or "memory" in controllers.split(","):
                root, names = (_MOUNT / "memory", _V1) if controllers else (_MOUNT, _V2)
                own = Path(path.lstrip("/"))
                found.append([Cgroup(root / level, names) for level in (own, *own.parents)])
    return found
