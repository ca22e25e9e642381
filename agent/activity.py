"""Tells from outside whether a rank's process tree is working. Measured only while somebody waits."""

from __future__ import annotations

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from nccl_supervisor.agent import tcp
from nccl_supervisor.proto.v1.observation_pb2 import Activity

# Above what an idle rank's polling threads and keepalives use, and far below any real work.
_CPU_SHARE = 0.05
_DISK_BYTES_PER_S = 16_384
_NETWORK_BYTES_PER_S = 1024

_MIN_INTERVAL_S = 0.7  # CPU time comes in ticks of 10 ms.
_MAX_INTERVAL_S = 5.0
_IO_TRIES = 10
_IO_COUNTS = re.compile(r"^(?:rchar|wchar|read_bytes|write_bytes): (\d+)$", re.MULTILINE)
_HOUSEKEEPING_THREADS = re.compile(r"pt_nccl|NCCL|gloo_tcp_loop|cuda-EvtHandlr")


@dataclass(frozen=True)
class Tree:
    root: int  # The reaper, which holds the CPU time of the tree's dead.
    worker: int
    our_thread: int


@dataclass
class Usage:
    """Running totals."""

    cpu_s: float = 0.0
    disk_bytes: int = 0
    in_disk_wait: bool = False
    socket_bytes: dict[int, int] = field(default_factory=dict)  # By inode.


class ActivityMeter:
    def __init__(self, now: float) -> None:
        self._worked_at = self._sent_at = now
        self._last: tuple[float, Usage] | None = None
        self._signs: Activity | None = None

    def note_progress(self, at: float) -> None:
        self._worked_at, self._sent_at = max(self._worked_at, at), max(self._sent_at, at)
        if self._last and self._last[0] < at:  # The next comparison would credit this work to a later moment.
            self._last = self._signs = None

    def is_due(self, now: float) -> bool:
        return self._last is None or now - self._last[0] >= _MIN_INTERVAL_S

    def add(self, usage: Usage, now: float) -> None:
        last, self._last, self._signs = self._last, (now, usage), None
        if last is None or now - last[0] > _MAX_INTERVAL_S:
            return
        interval_s, before = now - last[0], last[1]
        moved = sum(count - before.socket_bytes.get(inode, 0) for inode, count in usage.socket_bytes.items())
        self._signs = Activity(
            cpu=usage.cpu_s - before.cpu_s >= _CPU_SHARE * interval_s,
            disk=usage.in_disk_wait or usage.disk_bytes - before.disk_bytes >= _DISK_BYTES_PER_S * interval_s,
            network=moved >= _NETWORK_BYTES_PER_S * interval_s,
        )
        if self._signs.cpu or self._signs.disk or self._signs.network:
            self._worked_at = now
        if self._signs.network:
            self._sent_at = now

    def activity(self, now: float) -> Activity | None:
        if self._signs is None or self._last is None or now - self._last[0] > _MAX_INTERVAL_S:
            return None
        activity = Activity(idle_s=now - self._worked_at, network_idle_s=now - self._sent_at)
        activity.MergeFrom(self._signs)
        return activity


def measure(trees: Mapping[int, Tree], store_port: int) -> dict[int, Usage]:
    """Reads much of /proc, so it belongs on a thread."""
    children: dict[int, list[psutil.Process]] = defaultdict(list)
    for pid in psutil.pids():
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(pid)
            children[process.ppid()].append(process)
    sockets = {inode: c.bytes_moved for inode, c in tcp.connections().items() if c.peer_port != store_port}
    return {key: _usage(tree, children, sockets) for key, tree in trees.items()}


def _usage(tree: Tree, children: Mapping[int, list[psutil.Process]], sockets: Mapping[int, int]) -> Usage:
    usage = Usage()
    members = list(children.get(tree.root, []))
    for process in members:
        members += children.get(process.pid, [])
    with contextlib.suppress(psutil.Error):
        members.append(psutil.Process(tree.root))
    for process in members:
        with contextlib.suppress(psutil.Error, OSError), process.oneshot():
            usage.cpu_s += sum(process.cpu_times()[:4])
            usage.in_disk_wait |= process.status() == psutil.STATUS_DISK_SLEEP
            if process.pid == tree.worker:
                usage.cpu_s -= _housekeeping_cpu_s(process, tree.our_thread)
            usage.socket_bytes.update({inode: sockets[inode] for inode in _socket_inodes(process.pid) & sockets.keys()})
            usage.disk_bytes += _disk_bytes(process.pid, tree.our_thread if process.pid == tree.worker else 0)
    return usage


def _disk_bytes(pid: int, our_thread: int) -> int:
    """Without our own thread's, which reads source files for the very look that this is measured for."""
    ours = f"/proc/{pid}/task/{our_thread}/io"
    for _ in range(_IO_TRIES):
        before, total, after = _io_bytes(ours), _io_bytes(f"/proc/{pid}/io"), _io_bytes(ours)
        if before == after:
            break
    return total - after


def _io_bytes(path: str) -> int:
    # The counts of characters include network file systems; the counts of bytes include memory-mapped files.
    with contextlib.suppress(OSError):  # Some kernels keep no such counts.
        return sum(map(int, _IO_COUNTS.findall(Path(path).read_text())))
    return 0


def _housekeeping_cpu_s(process: psutil.Process, our_thread: int) -> float:
    total = 0.0
    for thread in process.threads():
        with contextlib.suppress(OSError):
            name = Path(f"/proc/{process.pid}/task/{thread.id}/comm").read_text(errors="replace")
            if thread.id == our_thread or _HOUSEKEEPING_THREADS.match(name):
                total += thread.user_time + thread.system_time
    return total


def _socket_inodes(pid: int) -> set[int]:
    inodes = set()
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            if (target := os.readlink(f"/proc/{pid}/fd/{fd}")).startswith("socket:["):
                inodes.add(int(target[8:-1]))
    return inodes


def stop_state(pid: int) -> tuple[bool, bool]:
    """Whether the process is stopped by a signal, and whether a debugger or tracer is attached."""
    with contextlib.suppress(OSError):
        status = Path(f"/proc/{pid}/status").read_text(errors="replace")
        return "\nState:\tT" in status, re.search(r"\nTracerPid:\t[1-9]", status) is not None
    return False, False
