"""starts_its_ranks.py HOW BACKEND: two ranks that keep their state, and fail as the files in the working folder say."""

import gc
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path


def train(rank):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    import rig

    import nccl_supervisor

    rig.start()
    weights = rig.torch.zeros(8, device=rig.DEVICE, requires_grad=True)
    kept = nccl_supervisor.keep(weights=weights)
    restart = os.environ["TORCHELASTIC_RESTART_COUNT"]
    rig.say(f"rank {rank} of restart {restart} begins at step {kept.step}, right: {weights.eq(kept.step).all()}")
    while True:
        votes = rig.torch.tensor([float(os.path.exists("finish"))], device=rig.DEVICE)
        rig.dist.all_reduce(votes)
        weights.data += 1
        kept.commit()
        if votes.item():
            break
        if (order := Path(f"kill-{rank}")).exists():
            order.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        if (order := Path(f"stick-{rank}")).exists():
            order.unlink()
            threading.Event().wait()
        time.sleep(0.02)
    rig.dist.destroy_process_group()


if __name__ == "__main__":
    if sys.argv[1] == "spawn":
        gc.disable()  # It takes a third of the time of the imports.
        import torch

        torch.multiprocessing.spawn(train, nprocs=2)
    elif sys.argv[1] == "as_rank_0":  # As Lightning does.
        subprocess.Popen([sys.executable, __file__, "rank_1", sys.argv[2]])
        train(0)
    else:
        train(1)
