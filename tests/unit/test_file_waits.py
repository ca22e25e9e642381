"""Real threads that wait for a real FUSE mount, or for something else, seen through what a kernel may show of them."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest

from nccl_supervisor.ncclext.shared import file_waits, procfs
from support.sandbox import wait_for
from support.slow_mount import mounted

WAITER = """
import fcntl, mmap, os, select, socket, sys, threading, time
path, fifo, name, wait = sys.argv[1:]
def opened():
    return os.open(path, os.O_RDWR)
def run():
    with open("/proc/thread-self/comm", "w") as comm:
        comm.write(name)
    code = compile(wait, "wait", "exec")
    print(threading.get_native_id(), flush=True)
    exec(code, globals())
threading.Thread(target=run).start()
"""

# The request that the server holds back, and code that waits for it.
FILE_WAITS = {
    "stat": ("lookup", "os.stat(path)"),
    "open": ("open", "opened()"),
    "read": ("read", "os.read(opened(), 1)"),
    "write": ("write", "os.write(opened(), b'x')"),
    "fsync": ("fsync", "os.fsync(opened())"),
    "close": ("flush", "os.close(opened())"),
    "mmap": ("read", "mmap.mmap(opened(), 0)[0]"),
    "sendfile": ("read", "os.sendfile(os.pipe()[1], opened(), 0, 1)"),
}
OTHER_WAITS = {
    "lock": "threading.Event().wait()",
    "sleep": "time.sleep(3600)",
    "pipe": "os.read(os.pipe()[0], 1)",
    "fifo": "os.read(os.open(fifo, os.O_RDWR), 1)",
    "socket": "pair = socket.socketpair(); os.read(pair[0].fileno(), 1)",
    "terminal": "os.read(os.openpty()[1], 1)",
    "poll": "select.poll().poll()",
    "epoll": "select.epoll().poll()",
    "file_lock": "[fcntl.flock(os.open(fifo, os.O_RDWR), fcntl.LOCK_EX) for _ in range(2)]",
}
KERNELS = {
    "shows_all": {},
    "wchan_is_0": {"wchan": "0"},
    "no_wchan": {"wchan": None},
    "no_syscall": {"syscall": None},
}


@contextlib.contextmanager
def waiting(tmp_path, code, slow="nothing", name="loader"):
    """The folder in /proc of a thread, not the main one, that has gone to sleep in `code`."""
    os.mkfifo(tmp_path / "fifo")
    with mounted(tmp_path / "bucket", slow) as mount:
        command = [sys.executable, "-I", "-c", WAITER, mount.file, tmp_path / "fifo", name, code]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
            try:
                thread = f"{process.pid}/task/{int(process.stdout.readline())}"
                wait_for(lambda: slow == "nothing" or mount.is_holding, f"a {slow} request")
                wait_for(lambda: is_asleep(process.pid), "the threads to sleep")
                yield Path("/proc", thread)
            finally:
                mount.answer()
                process.kill()


def is_asleep(pid):
    """A thread that only waits for the GIL would have woken the other, or been woken, between the two looks."""

    def look():
        return [(thread / "status").read_text() for thread in Path(f"/proc/{pid}/task").iterdir()]

    first = look()
    return not any("State:\tR" in status for status in first) and first == look()


def seen_through(kernel, thread, folder):
    """A copy of the thread's folder in which some files say something else, or are missing."""
    folder.mkdir()
    for name in ("wchan", "syscall", "stat", "fd", "fdinfo", "mountinfo"):
        if name not in kernel:
            (folder / name).symlink_to(thread / name)
        elif kernel[name] is not None:
            (folder / name).write_text(kernel[name])
    return file_waits.is_waiting(str(folder))


def verdicts(thread, tmp_path):
    try:
        (thread / "syscall").read_text()
        shows_both = (thread / "wchan").read_text() != "0"
    except OSError:
        shows_both = False
    kernels = KERNELS if shows_both else {"shows_all": {}}
    return {name: seen_through(kernel, thread, tmp_path / name) for name, kernel in kernels.items()}


def in_disk_wait(thread, our_thread=0):
    pid = int(thread.parent.parent.name)
    return procfs.usage([pid], pid, our_thread)["in_disk_wait"]


@pytest.mark.parametrize("call", FILE_WAITS)
def test_a_wait_for_the_mount_is_work(tmp_path, call):
    slow, code = FILE_WAITS[call]
    with waiting(tmp_path, code, slow) as thread:
        assert in_disk_wait(thread)
        assert [kernel for kernel, waits in verdicts(thread, tmp_path).items() if not waits] == []


@pytest.mark.parametrize("kind", OTHER_WAITS)
def test_another_wait_beside_the_mount_is_not(tmp_path, kind):
    with waiting(tmp_path, OTHER_WAITS[kind]) as thread:
        assert not in_disk_wait(thread)
        assert [kernel for kernel, waits in verdicts(thread, tmp_path).items() if waits] == []


def test_the_wait_of_our_own_thread_is_not(tmp_path):
    with waiting(tmp_path, "opened()", "open") as thread:
        assert not in_disk_wait(thread, our_thread=int(thread.name))


def test_the_wait_of_a_watchdog_is_not(tmp_path):
    with waiting(tmp_path, "opened()", "open", name="pt_nccl_watchdg") as thread:
        assert not in_disk_wait(thread)


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="the system calls have the numbers of x86-64")
@pytest.mark.parametrize(
    ("state", "function", "call", "mount", "waits"),
    [
        pytest.param("D", "rpc_wait_bit_killable", 0, "nfs4", True, id="nfs"),
        pytest.param("I", "0", 0, "lustre", True, id="lustre_state"),
        pytest.param("S", "ptlrpc_set_wait", None, "lustre", True, id="lustre_function"),
        pytest.param("S", "wait_woken", 0, "ceph", True, id="ceph"),
        pytest.param("S", "wait_woken", 0, "devpts", False, id="terminal"),
        pytest.param("S", "fuse_dev_do_read", 0, "devtmpfs", False, id="a_fuse_server"),
        pytest.param("S", "wait_for_partner", 257, "fuse.gcsfuse", False, id="opening_a_fifo"),
        pytest.param("S", "0", 257, "ext4", False, id="opening_a_fifo_without_wchan"),
        pytest.param("D", "os_acquire_rwlock_read", 16, "devtmpfs", False, id="a_gpus_driver"),
        pytest.param("T", "0", -1, "fuse.gcsfuse", False, id="stopped"),
    ],
)
def test_made_up_threads(tmp_path, state, function, call, mount, waits):
    files = {
        "stat": f"7 (a) b) {state} 1",
        "wchan": function,
        "syscall": "" if call is None else f"{call} 0xa 0x0 0x0 0x0 0x0 0x0 0x0 0x0\n",
        "fdinfo/10": "pos:\t0\nflags:\t0100000\nmnt_id:\t31\n",
        "mountinfo": f"30 1 8:1 / / rw - ext4 /dev/sda rw\n31 30 0:50 / /data rw shared:1 - {mount} source rw\n",
    }
    for name in ("fd", "fdinfo"):
        (tmp_path / name).mkdir()
    (tmp_path / "fd/10").symlink_to("/data/shard")
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    assert file_waits.is_waiting(str(tmp_path)) == waits
