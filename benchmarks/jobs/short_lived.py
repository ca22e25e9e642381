"""Fails in each attempt but the last, in three ways by turns. It needs no torch, so an attempt takes a moment.

python short_lived.py RESTARTS PAUSE_EVERY
"""

import os
import signal
import sys
import time
from pathlib import Path

restarts, pause_every = map(int, sys.argv[1:])
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
print(f"rank {rank} is in attempt {attempt}")
if attempt % pause_every == 0:
    Path(f"paused {attempt}").touch()
    while not Path(f"measured {attempt}").exists():
        time.sleep(0.02)
if attempt < restarts:
    if rank != attempt % 2:
        time.sleep(3600)
    if attempt % 3 == 0:
        raise ValueError(f"sample {attempt} is bad")
    if attempt % 3 == 1:
        sys.exit(3)
    os.kill(os.getpid(), signal.SIGKILL)
