"""How much memory the job can still take: the least of what the machine and each cgroup above us allow."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

# The limit, the use, and the key in memory.stat of the cache that the kernel would drop first.
_V2 = ("memory.max", "memory.current", "inactive_file")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


class Room(NamedTuple):
    free: int
    total: int


def rooms(cgroups: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> Iterator[Room]:
    machine = psutil.virtual_memory()
    yield Room(machine.available, machine.total)
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers in ("", "memory"):
            own = Path(path.lstrip("/"))
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError, KeyError):  # No such level, or no limit.
                    level, (limit, *usage) = cgroups / controllers / folder, _V1 if controllers else _V2
                    if (total := int((level / limit).read_text())) < machine.total:  # Adding up the use is slow.
                        yield Room(total - _used(level, *usage), total)


def _used(level: Path, use: str, cache: str) -> int:
    stats = dict(line.split() for line in (level / "memory.stat").read_text().splitlines())
    return int((level / use).read_text()) - int(stats[cache])
