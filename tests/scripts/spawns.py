"""spawns.py START_METHOD FAULT: a script that starts its own two ranks, which have no RANK variable."""

import gc
import os
import signal
import sys
import threading
import time

gc.disable()  # It takes a third of the time of the imports.

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


def train(rank):
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    while not os.path.exists("go"):
        time.sleep(0.05)
    dist.barrier()
    if rank == 1 and sys.argv[2] == "raises":
        raise ValueError("bad batch")
    if rank == 1 and sys.argv[2] == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if rank == 1:
        threading.Event().wait()
    while True:
        dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=2, start_method=sys.argv[1])
