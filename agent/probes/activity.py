"""Tells from outside whether a rank's process tree is working. Measured only while somebody waits."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from nccl_supervisor.agent.probes import tcp
from nccl_supervisor.ncclext.shared import messages, procfs
from nccl_supervisor.proto.timeouts import LONGEST_MEASUREMENT_S, SHORTEST_MEASUREMENT_S
from nccl_supervisor.proto.v1.observation_pb2 import Activity

# Above what an idle rank's polling threads and keepalives use, and far below any real work.
_CPU_SHARE = 0.05
_DISK_BYTES_PER_S = 16_384
_NETWORK_BYTES_PER_S = 1024


@dataclass(frozen=True)
class Tree:
    """The ids that say which processes and threads to measure for one rank."""

    root: int  # The reaper or the exit reporter, which holds the CPU time of the processes that have ended.
    worker: int
    our_thread: int


@dataclass(frozen=True)
class Usage:
    """The running totals of a rank's process tree: CPU time, and bytes on disks and sockets."""

    cpu_s: float
    disk_bytes: int
    in_disk_wait: bool
    socket_bytes: dict[int, int]  # By inode.


class ActivityMeter:
    """A rank's last measurement, the signs of work that it showed, and when the rank last worked."""

    def __init__(self, now: float) -> None:
        self._worked_at = self._sent_at = self._moved_at = now
        self._last: tuple[float, Usage] | None = None
        self._signs: Activity | None = None

    def note_progress(self, at: float) -> None:
        self._worked_at, self._sent_at = max(self._worked_at, at), max(self._sent_at, at)
        self._moved_at = max(self._moved_at, at)
        if self._last and self._last[0] < at:  # The next comparison would credit this work to a later moment.
            self._last = self._signs = None

    def is_due(self, now: float) -> bool:
        return self._last is None or now - self._last[0] >= SHORTEST_MEASUREMENT_S

    def add(self, usage: Usage, now: float) -> None:
        last, self._last, self._signs = self._last, (now, usage), None
        if last is None or now - last[0] > LONGEST_MEASUREMENT_S:
            return
        interval_s, before = now - last[0], last[1]
        moved = sum(count - before.socket_bytes.get(inode, 0) for inode, count in usage.socket_bytes.items())
        moved_on_disk = usage.disk_bytes - before.disk_bytes >= _DISK_BYTES_PER_S * interval_s
        self._signs = Activity(
            cpu=usage.cpu_s - before.cpu_s >= _CPU_SHARE * interval_s,
            disk=usage.in_disk_wait or moved_on_disk,
            network=moved >= _NETWORK_BYTES_PER_S * interval_s,
        )
        if self._signs.cpu or self._signs.disk or self._signs.network:
            self._worked_at = now
        if self._signs.cpu or moved_on_disk or self._signs.network:
            self._moved_at = now
        if self._signs.network:
            self._sent_at = now

    def activity(self, now: float) -> Activity | None:
        if self._signs is None or self._last is None or now - self._last[0] > LONGEST_MEASUREMENT_S:
            return None
        activity = Activity(idle_s=now - self._worked_at, network_idle_s=now - self._sent_at)
        activity.still_s = 0.0 if self._moved_at >= self._last[0] else now - self._moved_at
        activity.MergeFrom(self._signs)
        return activity


def measure(
    trees: Mapping[int, Tree | messages.Usage], store_port: int, workers: Collection[int] = ()
) -> dict[int, Usage]:
    """Reads much of /proc, so it belongs on a thread. A worker that we cannot see has measured its own tree.

    `workers` are the pids of all ranks. Under Lightning rank 0 is the parent of the others, whose work is not its own.
    """
    children = procfs.children()
    moved = {inode: c.bytes_moved for inode, c in tcp.connections().items() if c.peer_port != store_port}

    def usage(tree: Tree | messages.Usage) -> Usage:
        if isinstance(tree, Tree):
            others = (procfs.tree(pid, children) for pid in children.get(tree.worker, []) if pid in workers)
            members = set(procfs.tree(tree.root, children)).difference(*others)
            tree = procfs.usage(list(members), tree.worker, tree.our_thread)
        sockets = {inode: moved[inode] for inode in tree["sockets"] if inode in moved}
        return Usage(tree["cpu_s"], tree["disk_bytes"], tree["in_disk_wait"], sockets)

    return {key: usage(tree) for key, tree in trees.items()}


def stop_state(pid: int) -> tuple[bool, bool]:
    """Whether the process is stopped by a signal, and whether a debugger or tracer is attached."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        return "\nState:\tT" in status, re.search(r"\nTracerPid:\t[1-9]", status) is not None
    return False, False
