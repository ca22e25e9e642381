"""Runs a training script as it is, and makes rank 1 go wrong: a crash in the first attempt, a hang in the second.

python with_faults.py {faults,none} SCRIPT [ARGS]
"""

import itertools
import os
import runpy
import sys
import threading
import time

from torch.optim.optimizer import register_optimizer_step_post_hook

FAULT_AFTER_STEPS = 62
EXTRA_STEP_S = 0.1  # This model's steps are far shorter than a real one's.


def read_shard() -> None:
    raise OSError("shard 17 is corrupt")


def wait_for_storage() -> None:
    threading.Event().wait()


def main() -> None:
    rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
    # NCCL lets two ranks share a GPU only if they seem to be on different machines.
    os.environ.update(NCCL_HOSTID=f"demo{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", GLOO_SOCKET_IFNAME="lo")
    faults = [read_shard, wait_for_storage] if sys.argv[1] == "faults" else []
    if faults:
        register_optimizer_step_post_hook(lambda *_: time.sleep(EXTRA_STEP_S))
    if rank == 1 and attempt < len(faults):
        steps = itertools.count(1)
        register_optimizer_step_post_hook(lambda *_: faults[attempt]() if next(steps) == FAULT_AFTER_STEPS else None)
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    main()
