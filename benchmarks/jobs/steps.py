"""steps.py BACKEND gpt|tiny: trains for ever. Rank 0 writes the time of each step's end to the file `steps`."""

from stamps import RANK  # noqa: I001

import sys
import time

import torch
import torch.distributed as dist
from small_gpt import device, train_one_step

load, one = sys.argv[2], torch.ones(1, device=device)


def tiny() -> None:
    for _ in range(100):
        dist.all_reduce(one, dist.ReduceOp.MAX)
    one.item()


with open("steps" if RANK == 0 else "/dev/null", "w", buffering=1) as steps:
    while True:
        train_one_step() if load == "gpt" else tiny()
        steps.write(f"{time.monotonic()}\n")
