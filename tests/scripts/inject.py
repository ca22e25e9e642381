"""inject.py STEP SCRIPT: runs a script unchanged, with rank 1 killed in attempt 0 and stuck in attempt 1."""

import itertools
import os
import runpy
import signal
import sys
import threading

from torch.optim.optimizer import register_optimizer_step_post_hook

FAULTS = [lambda: os.kill(os.getpid(), signal.SIGKILL), threading.Event().wait]

attempt, at_step, steps = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(sys.argv[1]), itertools.count(1)
if os.environ["RANK"] == "1" and attempt < len(FAULTS):
    register_optimizer_step_post_hook(lambda *_: FAULTS[attempt]() if next(steps) == at_step else None)
sys.argv = sys.argv[2:]
runpy.run_path(sys.argv[0], run_name="__main__")
