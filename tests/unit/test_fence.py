"""The fence, with a C call that blocks standing in for a collective. The GPU tests do the same with a real abort."""

import subprocess
import sys

import pytest

from support.sandbox import DEADLINE_S

SCRIPT = """
import atexit, ctypes, os, signal, sys, threading, time
from nccl_supervisor.ncclext.runtime.fence import Fence

fence, libc = Fence(), ctypes.CDLL(None)
collectives = [ctypes.create_string_buffer(64) for _ in range(2)]
for mutex in collectives:
    libc.pthread_mutex_lock(mutex)

def leak(how):
    os.write(1, f"{how} ".encode())

def other_thread():
    libc.pthread_mutex_lock(collectives[1])
    leak("thread")

def is_blocked(thread, on):
    return open(f"/proc/self/task/{thread.native_id}/syscall").read().split()[1:2] == [hex(ctypes.addressof(on))]

def monitor():
    threads = [threading.main_thread(), other]
    while not all(map(is_blocked, threads, collectives)):
        time.sleep(0.01)
    for number in pending:
        signal.pthread_kill(threading.main_thread().ident, number)
    while not all(map(is_blocked, threads, collectives)):
        time.sleep(0.01)
    if sys.argv[1] == "fenced":
        assert fence.close()
    for mutex in collectives:  # The abort.
        libc.pthread_mutex_unlock(mutex)
    if sys.argv[1] == "fenced":
        os.kill(os.getpid(), signal.SIGTERM)
        while not all(is_blocked(thread, fence._mutex) for thread in threads):
            time.sleep(0.01)
        leak("parked")
        os._exit(0)

pending = [getattr(signal, name) for name in sys.argv[2:]]
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGTERM):
    signal.signal(number, lambda *_: leak("handler"))
atexit.register(leak, "atexit")
other = threading.Thread(target=other_thread)
other.start()
threading.Thread(target=monitor).start()
try:
    libc.pthread_mutex_lock(collectives[0])
    leak("next")
finally:
    leak("finally")
"""


def what_ran(*arguments):
    result = subprocess.run(
        [sys.executable, "-c", SCRIPT, *arguments], capture_output=True, text=True, timeout=DEADLINE_S
    )
    return set(result.stdout.split())


@pytest.mark.parametrize("pending", [[], ["SIGTERM"], ["SIGHUP", "SIGTERM"], ["SIGINT"]], ids=str)
def test_no_user_code_runs_after_the_fence(pending):
    assert what_ran("fenced", *pending) == {"parked"}


def test_without_it_all_of_that_code_runs():
    assert what_ran("open", "SIGTERM") == {"next", "finally", "handler", "atexit", "thread"}
