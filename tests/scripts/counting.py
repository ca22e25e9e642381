"""Keeps weights whose every element is the step. Files in the working folder tell it what to do meanwhile."""

import os
import signal
import time
from pathlib import Path

from rig import BACKEND, DEVICE, RANK, WORLD, dist, say, torch

import nccl_supervisor

CHECKPOINT_STEP = 3


def number(name, default):
    return int(Path(name).read_text()) if os.path.exists(name) else default


def takes(name):
    path = Path(f"{name}-{RANK}")
    return path.exists() and path.unlink() is None


class Fussy:
    def state_dict(self):
        if os.path.exists(f"unreadable-{RANK}"):
            raise OSError("the index is gone")
        return {}

    def load_state_dict(self, state):
        if takes("unloadable"):
            raise KeyError("position")


dist.init_process_group(BACKEND)
other = dist.new_group()
dist.all_reduce(torch.ones(1, device=DEVICE), group=other)
weights, history = torch.zeros(number(f"size-{RANK}", 1000), device=DEVICE, requires_grad=True), {}
kept = nccl_supervisor.keep(weights=weights, history=history, fussy=Fussy())
if not kept.restored:
    kept.step = number(f"start-{RANK}", CHECKPOINT_STEP)
    weights.data.fill_(kept.step)
say(f"rank {RANK} begins at step {kept.step}, restored: {kept.restored}, right: {weights.eq(kept.step).all()}")
while True:
    votes = torch.tensor([1.0, os.path.exists("finish"), os.path.exists("crossed")], device=DEVICE)
    dist.all_reduce(votes)
    weights.data += votes[0] / WORLD
    if takes("poison"):
        weights.data[7] = torch.nan
    if takes("grow"):
        history["grown"] = torch.ones(1 << 20)
    if kept.step + 1 == number("bad-step", 0):
        raise ValueError("this batch is bad")
    kept.commit(resumable=(kept.step + 1) % number("resumable-every", 1) == 0)
    if takes("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    if votes[2]:  # The GPUs wait for each other, while the CPUs go on committing. An abort lets the copies finish.
        Path("crossed").unlink(missing_ok=True)
        dist.all_reduce(votes := torch.ones(1, device=DEVICE), group=other if RANK else None)
        for _ in range(100):
            weights.data += votes[0] / WORLD
            kept.commit()
            time.sleep(0.02)
        votes.item()
    if votes[1]:
        break
    time.sleep(0.02)
say(f"rank {RANK} ends with {sorted(history)}")
dist.destroy_process_group()
