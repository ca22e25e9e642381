"""Trains with keep() on any number of ranks, until the file `finish` appears.

Rank 0 saves the whole state of each step, and every rank compares what it has restored with that.
"""

import os
import sys
import time

from rig import BACKEND, DEVICE, RANK, WORLD, dist, say, torch
from torch import nn

import nccl_supervisor


def ddp(model):
    return nn.parallel.DistributedDataParallel(model)


def fsdp(model):
    from torch.distributed.fsdp import fully_shard

    return fully_shard(model, mesh=dist.device_mesh.init_device_mesh(DEVICE.type, (WORLD,)))


def whole(tensor):
    """Not through `full_tensor`, whose gathering of uneven shards Gloo may still be at when Python ends."""
    if not hasattr(tensor, "to_local"):
        return tensor.detach().cpu().clone()
    shards = [None] * WORLD
    dist.all_gather_object(shards, tensor.to_local().detach().cpu())
    return torch.cat(shards)


def whole_state():
    moments = {number: {key: whole(each) for key, each in own.items()} for number, own in enumerate_state()}
    weights = {name: whole(each) for name, each in model.state_dict().items()}
    return {"model": weights, "optimizer": moments, "lr": scheduler.get_last_lr(), "seen": numbers["seen"]}


def enumerate_state():
    return sorted(optimizer.state_dict()["state"].items())


if BACKEND == "nccl":
    torch.cuda.set_device(DEVICE)
dist.init_process_group(BACKEND)
torch.manual_seed(RANK)
model = globals()[sys.argv[1]](nn.Sequential(nn.Linear(8, 7), nn.GELU(), nn.Linear(7, 1)).to(DEVICE))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999)
numbers, noise = {"seen": 0, "own": f"fresh on {RANK}"}, torch.Generator().manual_seed(RANK)
fresh = noise.get_state()
kept = nccl_supervisor.keep(model=model, optimizer=optimizer, scheduler=scheduler, numbers=numbers, noise=noise)
if kept.restored:
    torch.testing.assert_close(whole_state(), torch.load(f"state-{kept.step}.pt"), rtol=0, atol=0)
own = f"{numbers['own']}, fresh noise: {noise.get_state().equal(fresh)}"
say(f"rank {RANK} of {WORLD} restored: {kept.restored}, resized: {kept.resized}, {own}")
while True:
    optimizer.zero_grad()
    model(torch.randn(4, 8, generator=noise).to(DEVICE)).sub(1).square().mean().backward()
    optimizer.step()
    scheduler.step()
    numbers["seen"] += 4 * WORLD
    numbers["own"] = f"trained on {RANK}"
    state = whole_state()
    if RANK == 0:
        torch.save(state, f"state-{kept.step + 1}.pt")
    votes = torch.tensor([float(os.path.exists("finish"))], device=DEVICE)
    dist.all_reduce(votes)
    if votes.item():
        break
    kept.commit()
    time.sleep(0.03)
dist.barrier()
dist.destroy_process_group()
