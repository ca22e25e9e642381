"""inject.py STEP SCRIPT: runs a script unchanged, with rank 1 killed in attempt 0 and stuck in attempt 1."""

import gc
import itertools
import os
import runpy
import signal
import sys
import threading

gc.disable()  # It takes a third of the time of the imports.

from torch.optim.optimizer import register_optimizer_step_post_hook  # noqa: E402

FAULTS = [lambda: os.kill(os.getpid(), signal.SIGKILL), threading.Event().wait]

attempt, at_step, steps = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(sys.argv[1]), itertools.count(1)
if os.environ["RANK"] == "1" and attempt < len(FAULTS):
    register_optimizer_step_post_hook(lambda *_: FAULTS[attempt]() if next(steps) == at_step else None)
sys.argv = sys.argv[2:]
variables = runpy.run_path(sys.argv[0], run_name="__main__")
os._exit(0)  # With the model still alive: PyTorch can deadlock when it is freed just after its Gloo group.
