"""Keeps tensors whose every element follows from the step, until the file `finish` appears.

In the story `shards`, one of them differs by rank. On finding `pause`, the ranks wait for `go` between a step's
collective and its commit. Steps are so long that each is kept.
"""

import os
import sys
import time

from rig import BACKEND, RANK, dist, say, torch, wait_for_file

import nccl_supervisor

dist.init_process_group(BACKEND)
share = RANK + 1 if sys.argv[1] == "shards" else 1
common, own = torch.zeros(1000, requires_grad=True), torch.zeros(1000, requires_grad=True)
kept = nccl_supervisor.keep(common=common, own=own)
finished = False
while not finished:
    votes = torch.tensor([os.path.exists("finish"), os.path.exists("pause") and not kept.restored]).float()
    dist.all_reduce(votes)
    finished, pauses = votes.tolist()
    if pauses:
        say("paused")
        wait_for_file("go")
    common.data += 3
    own.data += share
    kept.commit()
    time.sleep(0.2)
dist.destroy_process_group()
say(f"rank {RANK} has the same bits: {bool(common.eq(3 * kept.step).all() and own.eq(share * kept.step).all())}")
