"""soaked.py BACKEND: each attempt trains on from the checkpoint, and then has the next fault of `plan.json`."""

from stamps import RANK  # noqa: I001

import ctypes
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

STEPS_EACH = 23  # Not a multiple of the steps between saves, so that each fault loses some work.

device = "cuda" if sys.argv[1] == "nccl" else "cpu"
plan, attempt = json.loads(Path("plan.json").read_text()), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
dist.init_process_group(sys.argv[1])
world, other = dist.get_world_size(), dist.new_group()
dist.all_reduce(torch.ones(1, device=device), group=other)  # NCCL connects at the first use.


def gradient(weights: torch.Tensor, step: int, rank: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(step * world + rank)
    return (torch.randint(1000, (64,), generator=generator).to(device) + weights) % 1009


def go_wrong(fault: str, guilty: bool) -> None:
    probe = torch.ones(64, device=device)
    if guilty:
        {
            "kill": lambda: os.kill(os.getpid(), signal.SIGKILL),
            "segfault": lambda: ctypes.string_at(0),
            "raise": lambda: 1 / 0,
            "leave": lambda: os._exit(0),
            "lock": threading.Event().wait,
            "gil": lambda: ctypes.PyDLL(None).sleep(3600),
            "stop": lambda: os.kill(os.getpid(), signal.SIGSTOP),
            "wrong op": lambda: dist.broadcast(probe, (RANK + 1) % world),  # On NCCL the root would not wait.
            "crossed groups": lambda: dist.all_reduce(probe, group=other),
        }[fault]()
    else:
        dist.all_reduce(probe)
    probe[0].item()


done, weights = (
    torch.load("checkpoint.pt") if os.path.exists("checkpoint.pt") else (0, torch.zeros(64, dtype=torch.long))
)
weights, last = weights.to(device), STEPS_EACH * (attempt + 1)
for step in range(done + 1, last + 1):
    update = gradient(weights, step, RANK)
    dist.all_reduce(update)
    weights = (weights + update) % 1_000_003
    if RANK == 0 and step % 5 == 0:
        torch.save((step, weights.cpu()), "draft.pt")
        os.replace("draft.pt", "checkpoint.pt")
    time.sleep(0.01)
if attempt < len(plan):
    fault, culprit, pause_s = plan[attempt]
    time.sleep(pause_s)
    Path(f"fault {attempt}").touch()
    go_wrong(fault, culprit == RANK)
    sys.exit("user code ran on after a fault")
replay = torch.zeros_like(weights)
for step in range(1, last + 1):
    replay = (replay + sum(gradient(replay, step, rank) for rank in range(world))) % 1_000_003
dist.destroy_process_group()
sys.exit(None if torch.equal(weights, replay) else "the weights differ from those of a run without faults")
