"""Rank 0 runs two trials, each with a new rank 1, and forks a loader as soon as it has a group."""

import gc
import multiprocessing
import os
import time

gc.disable()  # It takes a third of the time of the imports.

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402


def wait_for_file(name):
    while not os.path.exists(name):
        time.sleep(0.05)


def trial(number, rank):
    if rank and number:
        time.sleep(2)  # A real peer has imports to do, while rank 0 waits in its second init.
    dist.init_process_group("gloo", init_method=f"file://{os.getcwd()}/store-{number}", rank=rank, world_size=2)
    loader = forks.Process(target=wait_for_file, args=[f"go-{number}"])
    loader.start()
    os.write(1, f"trial {number} in {os.getpid()}\n".encode())
    loader.join()
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


def peer(number):
    wait_for_file(f"start-{number}")
    trial(number, 1)


forks = multiprocessing.get_context("fork")
peers = [forks.Process(target=peer, args=[number]) for number in range(2)]
for each in peers:
    each.start()
for number, each in enumerate(peers):
    open(f"start-{number}", "w").close()
    trial(number, 0)
    each.join()
