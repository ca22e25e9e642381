"""Tells whether a thread waits for a file system. It reads /proc alone: a look at a stuck mount would get stuck too.

Disks and NFS make a thread sleep in state D, and Lustre also in state I. FUSE, and at times Lustre and Ceph, use
state S, as locks and sockets do. Two files tell those apart, and a kernel may withhold either:

- `wchan` names the kernel function that sleeps. It is 0 or missing on some kernels, and some names say nothing.
- `syscall` has the system call and its arguments. Reading it takes the right to trace the thread.
"""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass

_IDLE_FUNCTIONS = re.compile(r"futex|poll|select|nanosleep|pipe_(read|write|wait)|fifo_open|wait_for_partner")
# A FUSE server that the script has started waits for requests in fuse_dev_do_read.
_FILE_FUNCTIONS = re.compile(r"request_wait_answer|_*fuse_(?!\w*dev)|ptlrpc_")
_SERVED_MOUNTS = re.compile(
    r"^(\d+) .* - (?:fuse|virtiofs|nfs4?\b|lustre|ceph|cifs|smb3|9p|gpfs|beegfs|wekafs|panfs|pvfs2|afs)", re.MULTILINE
)
_PAGE_FAULT = -1  # What `syscall` has for a thread that sleeps outside any call.
_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class _Calls:
    """The numbers of system calls on one kind of processor."""

    ioctl: int
    transfers: dict[int, tuple[int, ...]]  # They serve pipes and sockets too. With the places of their descriptors.
    on_files: frozenset[int]  # Only a file system makes these sleep, apart from the opening of a FIFO.


def _calls(*, ioctl: int, read_write: str, sendfile: int, splice: int, **on_files: str) -> _Calls:
    transfers = {**dict.fromkeys(map(int, read_write.split()), (0,)), sendfile: (0, 1), splice: (0, 2)}
    return _Calls(ioctl, transfers, frozenset(map(int, " ".join(on_files.values()).split())))


_CALLS = {
    "x86_64": _calls(
        ioctl=16,
        read_write="0 1 17 18 19 20 295 296 327 328",
        sendfile=40,
        splice=275,
        open_close_execve="2 85 257 437 3 59",
        stat_statfs_access="4 5 6 262 332 137 138 21 269 439",
        getdents_readlink_getxattr_chdir="217 89 267 191 80",
        fsync_truncate_fallocate="74 75 76 77 285",
        lseek_copy_file_range="8 326",
        mmap_munmap_msync_madvise="9 11 26 28",
        rename_mkdir_rmdir_unlink="82 264 316 83 258 84 87 263",
        link_symlink_chmod_utimensat="86 265 88 266 90 91 268 280",
    ),
    "aarch64": _calls(
        ioctl=29,
        read_write="63 64 65 66 67 68 69 70 286 287",
        sendfile=71,
        splice=76,
        open_close_execve="56 437 57 221",
        stat_statfs_access="79 80 291 43 44 48 439",
        getdents_readlink_getxattr_chdir="61 78 8 49",
        fsync_truncate_fallocate="82 83 45 46 47",
        lseek_copy_file_range="62 285",
        mmap_munmap_msync_madvise="222 215 227 233",
        rename_mkdir_rmdir_unlink="38 276 34 35",
        link_symlink_chmod_utimensat="37 36 52 53 88",
    ),
}.get(os.uname().machine, _Calls(ioctl=-2, transfers={}, on_files=frozenset()))


def is_waiting(thread: str) -> bool:
    """`thread` is its folder, /proc/PID/task/TID. False if it has gone."""
    function = _read(f"{thread}/wchan")
    if _FILE_FUNCTIONS.match(function):
        return True
    if _IDLE_FUNCTIONS.search(function):  # Most threads, of which a node has thousands, take just this one read.
        return False
    state = _read(f"{thread}/stat").rpartition(") ")[2][:1]
    if state not in ("D", "I", "S"):
        return False
    number, arguments = _system_call(thread)
    if state != "S":
        return number != _CALLS.ioctl  # That would be a GPU's driver.
    if number == _PAGE_FAULT or number in _CALLS.on_files:
        return bool(_served_mounts(thread))
    if number in _CALLS.transfers:
        used = {_mount_of(thread, int(arguments[place], 16)) for place in _CALLS.transfers[number]}
        return any(used) and not used.isdisjoint(_served_mounts(thread))
    return False


def _system_call(thread: str) -> tuple[int | None, list[str]]:
    with contextlib.suppress(ValueError):  # It is withheld, or says "running".
        number, *arguments = _read(f"{thread}/syscall").split()
        return int(number), arguments
    return None, []


def _mount_of(thread: str, fd: int) -> str:
    """The id of the file's mount. Empty for a pipe or a socket."""
    with contextlib.suppress(OSError):
        is_file = os.readlink(f"{thread}/fd/{fd}").startswith("/")
        if is_file and (found := re.search(r"^mnt_id:\s*(\d+)", _read(f"{thread}/fdinfo/{fd}"), re.MULTILINE)):
            return found[1]
    return ""


def _served_mounts(thread: str) -> set[str]:
    """The ids of the mounts that a process or another machine serves."""
    return set(_SERVED_MOUNTS.findall(_read(f"{thread}/mountinfo")))


def _read(path: str) -> str:
    """Empty if it cannot be read. With few system calls, since inside a worker each one gives up the GIL."""
    with contextlib.suppress(OSError):
        fd = os.open(path, os.O_RDONLY)
        try:
            return b"".join(iter(lambda: os.read(fd, _CHUNK_BYTES), b"")).decode(errors="replace")
        finally:
            os.close(fd)
    return ""
