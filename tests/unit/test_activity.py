import subprocess
import sys

import pytest

from nccl_supervisor.agent.probes import activity

WORKER = """
import sys, threading, time
def work():
    print(threading.get_native_id(), flush=True)
    sys.stdin.readline()
    open("/dev/zero", "rb").read(1 << 20)
    until = time.thread_time() + 0.3
    while time.thread_time() < until:
        pass
    print("done", flush=True)
    sys.stdin.readline()
threading.Thread(target=work).start()
"""


@pytest.mark.parametrize("ours", [True, False], ids=["our_thread", "the_scripts_thread"])
def test_what_our_own_thread_does_is_not_the_ranks_work(ours):
    with subprocess.Popen([sys.executable, "-c", WORKER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as worker:
        thread = int(worker.stdout.readline())
        trees = {0: activity.Tree(root=worker.pid, worker=worker.pid, our_thread=thread if ours else 0)}
        meter = activity.ActivityMeter(0)
        meter.add(activity.measure(trees, store_port=0)[0], 0)
        worker.stdin.write(b"\n")
        worker.stdin.flush()
        worker.stdout.readline()
        meter.add(activity.measure(trees, store_port=0)[0], 1)

    seen = meter.activity(1)
    assert (seen.cpu, seen.disk, seen.idle_s) == ((False, False, 1) if ours else (True, True, 0))
