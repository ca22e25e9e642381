"""large.py BYTES: rank 1 keeps that much, and rank 0 next to nothing. Neither does any work."""

import sys
import time

import torch
import torch.distributed as dist

import nccl_supervisor

dist.init_process_group("gloo")
weights = torch.empty(int(sys.argv[1]) // 4 if dist.get_rank() else 1)
kept = nccl_supervisor.keep(weights=weights)
if not kept.restored:
    weights.uniform_()
while True:
    dist.barrier()
    kept.commit()
    time.sleep(0.5)
