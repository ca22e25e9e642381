"""How much memory the job can still take: the least of what the machine and each cgroup above us allow."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from nccl_supervisor.ncclext.shared import cgroups


class Limit(NamedTuple):
    """The bytes that the machine or one cgroup has free, and allows in all."""

    free: int
    total: int


def free_bytes() -> int:
    return max(min(limit.free for limit in limits()), 0)


def limits() -> Iterator[Limit]:
    with open("/proc/meminfo") as file:
        kibibytes = {name: int(count) for name, count, *_ in map(str.split, file)}
    machine = Limit(kibibytes["MemAvailable:"] << 10, kibibytes["MemTotal:"] << 10)
    yield machine
    for cgroup in itertools.chain.from_iterable(cgroups.hierarchies()):
        total = cgroup.limit_bytes()
        if total is not None and total < machine.total and (used := cgroup.used_bytes()) is not None:
            yield Limit(total - used, total)
