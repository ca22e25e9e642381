"""Trains until the file `finish` appears. It saves only on SIGTERM, and slowly, so a hasty kill loses the save."""

import signal
import time
from pathlib import Path

from rig import BACKEND, DEVICE, RANK, dist, say, torch

SAVE_S = 3
CHECKPOINT = Path("checkpoint")

signals = []
signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
dist.init_process_group(BACKEND)
step = int(CHECKPOINT.read_text()) if CHECKPOINT.exists() else 0
if RANK == 0:
    say(f"training from step {step}")
stopped = finished = False
while not (stopped or finished):
    step += 1
    votes = torch.tensor([len(signals), Path("finish").exists()], device=DEVICE)
    dist.all_reduce(votes)
    stopped, finished = votes.tolist()
    time.sleep(0.1)
if stopped and RANK == 0:
    time.sleep(SAVE_S)
    CHECKPOINT.write_text(str(step))
    say(f"saved step {step} after {len(signals)} SIGTERM")
dist.barrier()
dist.destroy_process_group()
