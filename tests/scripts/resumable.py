"""Trains until the file `finish` appears, on any number of ranks, and checks its weights against a formula.

Rank N kills itself when it finds the file `kill-N`, and gets stuck when it finds `stick-N`.
"""

import os
import signal
import threading
import time
from pathlib import Path

from rig import BACKEND, DEVICE, RANK, WORLD, dist, say, torch

SAMPLES = 12


def takes(name):
    path = Path(f"{name}-{RANK}")
    return path.exists() and path.unlink() is None


dist.init_process_group(BACKEND)
step, weights = torch.load("checkpoint.pt") if os.path.exists("checkpoint.pt") else (0, 0)
first, finished = step + 1, False
while not finished:
    step += 1
    if takes("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    if takes("stick"):
        threading.Event().wait()
    update = torch.tensor([step * sum(range(RANK, SAMPLES, WORLD)), os.path.exists("finish")], device=DEVICE)
    dist.all_reduce(update)
    weights, finished = weights + update[0].item(), update[1].item()
    if RANK == 0 and step % 5 == 0:
        torch.save((step, weights), f"checkpoint.{os.getpid()}")
        os.replace(f"checkpoint.{os.getpid()}", "checkpoint.pt")
    if step == first + 10:
        say(f"training as rank {RANK} of {WORLD}")
    time.sleep(0.02)
dist.destroy_process_group()
say(f"weights right: {weights == sum(range(SAMPLES)) * step * (step + 1) // 2}")
