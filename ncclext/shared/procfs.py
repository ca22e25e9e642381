"""Reads process trees from /proc. The agent does, and so does a worker whose processes the agent cannot see."""

from __future__ import annotations

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Mapping

from nccl_supervisor.ncclext.shared import file_waits
from nccl_supervisor.ncclext.shared.messages import Usage

_TICKS_PER_S = os.sysconf("SC_CLK_TCK")
_IO_TRIES = 10
_IO_COUNTS = re.compile(r"^(?:rchar|wchar|read_bytes|write_bytes): (\d+)$", re.MULTILINE)
_HOUSEKEEPING_THREADS = re.compile(r"nccl-supervisor|pt_nccl|NCCL|gloo_tcp_loop|cuda-EvtHandlr")


def stat(path: object) -> dict[int, str]:
    """The fields of /proc/PATH/stat, by their numbers in proc(5). Raises OSError if it has gone."""
    head, _, tail = _read(f"/proc/{path}/stat").rpartition(")")
    if not tail:
        raise ProcessLookupError
    return {2: head.partition("(")[2], **dict(enumerate(tail.split(), 3))}


def identity(pid: int) -> str:
    """The same for two readers only if `pid` means the same process to both. Empty if unknown."""
    with contextlib.suppress(OSError):
        return f"{os.readlink('/proc/self/ns/pid')} {stat(pid)[22]}"
    return ""


def children() -> dict[int, list[int]]:
    found: dict[int, list[int]] = defaultdict(list)
    for pid in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            found[int(stat(pid)[4])].append(int(pid))
    return found


def tree(root: int, children_of: Mapping[int, list[int]]) -> list[int]:
    members = [root]
    for pid in members:
        members += children_of.get(pid, [])
    return members


def usage(members: list[int], worker: int, our_thread: int) -> Usage:
    """Without what our own thread and the communication libraries use, which is no work of the script's."""
    total: Usage = {"cpu_s": 0.0, "disk_bytes": 0, "in_disk_wait": False, "sockets": []}
    for pid in members:
        with contextlib.suppress(OSError):
            fields = stat(pid)
            total["cpu_s"] += _cpu_s(fields, 14, 15, 16, 17)
            total["in_disk_wait"] = total["in_disk_wait"] or fields[3] == "D" or _waits_for_a_file(pid, our_thread)
            if pid == worker:
                total["cpu_s"] -= _housekeeping_cpu_s(pid, our_thread)
            total["sockets"] += _socket_inodes(pid)
            total["disk_bytes"] += _disk_bytes(pid, our_thread if pid == worker else 0)
    return total


def own_usage() -> Usage:
    """Of the calling process's tree, with the calling thread as ours."""
    pid, _, thread = os.readlink("/proc/thread-self").split("/")
    return usage(tree(int(pid), children()), int(pid), int(thread))


def _read(path: str) -> str:
    with open(path, "rb", buffering=0) as file:
        return file.read().decode(errors="replace")


def _cpu_s(fields: Mapping[int, str], *numbers: int) -> float:
    return sum(int(fields[number]) for number in numbers) / _TICKS_PER_S


def _disk_bytes(pid: int, our_thread: int) -> int:
    """Our thread reads source files for the very look that this is measured for."""
    ours = f"/proc/{pid}/task/{our_thread}/io"
    for _ in range(_IO_TRIES):
        before, total, after = _io_bytes(ours), _io_bytes(f"/proc/{pid}/io"), _io_bytes(ours)
        if before == after:
            break
    return total - after


def _io_bytes(path: str) -> int:
    # The counts of characters include network file systems; the counts of bytes include memory-mapped files.
    with contextlib.suppress(OSError):  # Some kernels keep no such counts.
        return sum(map(int, _IO_COUNTS.findall(_read(path))))
    return 0


def _waits_for_a_file(pid: int, our_thread: int) -> bool:
    for thread in os.listdir(f"/proc/{pid}/task"):
        if int(thread) != our_thread and file_waits.is_waiting(f"/proc/{pid}/task/{thread}"):
            with contextlib.suppress(OSError):
                if not _HOUSEKEEPING_THREADS.match(stat(f"{pid}/task/{thread}")[2]):
                    return True
    return False


def _housekeeping_cpu_s(pid: int, our_thread: int) -> float:
    total = 0.0
    for thread in os.listdir(f"/proc/{pid}/task"):
        with contextlib.suppress(OSError):
            fields = stat(f"{pid}/task/{thread}")
            if int(thread) == our_thread or _HOUSEKEEPING_THREADS.match(fields[2]):
                total += _cpu_s(fields, 14, 15)
    return total


def _socket_inodes(pid: int) -> list[int]:
    inodes = []
    for fd in os.listdir(f"/proc/{pid}/fd"):
        with contextlib.suppress(OSError):
            if (target := os.readlink(f"/proc/{pid}/fd/{fd}")).startswith("socket:["):
                inodes.append(int(target[8:-1]))
    return inodes
