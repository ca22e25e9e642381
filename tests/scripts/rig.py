"""What the test scripts share. Each is run as `SCRIPT STORY BACKEND`, and a story is one of its functions."""

import gc
import os
import sys
import time
from pathlib import Path

RANK, WORLD = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
BACKEND = sys.argv[2]
# NCCL lets ranks share a GPU only if they seem to be on different machines.
os.environ.update(NCCL_HOSTID=f"test{RANK}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")

gc.disable()  # The collector takes a third of the time of these imports, and most of that of the exit.
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

gc.freeze()
gc.enable()

DEVICE = torch.device("cuda:0" if BACKEND == "nccl" else "cpu")


def ones(size=256, **options):
    return torch.ones(size, device=DEVICE, **options)


def step(group=None):
    gradient = ones()
    alone = (gradient._use_count(), sys.getrefcount(gradient))
    dist.all_reduce(gradient, group=group)
    # Gloo's thread needs the GIL to let go of the tensor, and aborts the process if Python is shutting down by then.
    while BACKEND == "gloo" and (gradient._use_count(), sys.getrefcount(gradient)) > alone:
        time.sleep(0.001)
    return gradient[0].item()


def start(**options):
    """Makes the default group and takes three steps, so the next collective is #4."""
    dist.init_process_group(BACKEND, **options)
    for _ in range(3):
        step()


def start_and_be_seen():
    """A group that comes and goes between two of our polls is not compared."""
    from nccl_supervisor.ncclext.runtime import current

    start()
    while not current.monitor._observer.groups.ever_created:
        time.sleep(0.01)


def burn(seconds):
    """With a third of a core, which is plainly work and leaves the rest to other tests."""
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        until = time.thread_time() + 0.002
        while time.thread_time() < until:
            sum(range(1000))
        time.sleep(0.004)


def say(text):
    os.write(1, f"{text}\n".encode())


def wait_for_file(name):
    while not Path(name).exists():
        time.sleep(0.05)


def play(stories):
    stories[sys.argv[1]]()
    if dist.is_initialized():
        step()
        dist.destroy_process_group()
    say(f"rank {RANK} is done")
