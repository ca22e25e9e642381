"""Trains with keep() until the file `finish` appears. Then it trains as many steps without, and compares the bits.

Rank N kills itself when it finds the file `kill-N`, and gets stuck when it finds `stick-N`.
"""

import hashlib
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import numpy
from rig import BACKEND, DEVICE, RANK, WORLD, dist, say, torch
from torch import nn

import nccl_supervisor

torch.use_deterministic_algorithms(True)


def layers():
    return nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Linear(16, 8), nn.Dropout(0.2)).to(DEVICE)


def simple(model, **options):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, **options)

    def steps():
        while True:
            optimizer.zero_grad()
            model(torch.randn(4, 8, device=DEVICE)).sub(1).square().mean().backward()
            optimizer.step()
            yield

    return {"model": model, "optimizer": optimizer}, steps


def ddp():
    return simple(nn.parallel.DistributedDataParallel(layers()), fused=True)


def compiled():
    return simple(torch.compile(nn.parallel.DistributedDataParallel(layers()), backend="aot_eager"))


def mesh(*shape, **options):
    return dist.device_mesh.init_device_mesh(DEVICE.type, shape, **options)


def fsdp(over=None):
    from torch.distributed.fsdp import fully_shard

    model, over = layers(), over or mesh(WORLD)
    fully_shard(model[0], mesh=over)
    values, steps = simple(fully_shard(model, mesh=over))

    def steps_with_evaluation():
        """That leaves the root's weights gathered. Every commit must let go of them, or the ranks may differ."""
        for _ in steps():
            with torch.no_grad():
                model(torch.ones(1, 8, device=DEVICE))
            yield
            assert is_replay or isinstance(model[2].weight, dist.tensor.DTensor)
            model.reshard()

    return values, steps_with_evaluation


def hsdp():
    return fsdp(mesh(2, WORLD // 2, mesh_dim_names=("copies", "shards")))


def tensor_parallel():
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    return simple(parallelize_module(layers(), mesh(WORLD), plan, src_data_rank=None))


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.tied, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.tied.weight = self.first.weight
        self.norm = nn.BatchNorm1d(8)
        self.convolution = nn.Conv2d(2, 2, 2).to(memory_format=torch.channels_last)
        self.transposed = nn.Parameter(torch.randn(8, 3).t())
        self.small = nn.Parameter(torch.ones(8, dtype=torch.bfloat16))
        self.empty = nn.Parameter(torch.ones(0))
        self.mask = nn.Parameter(torch.tensor([0, -torch.inf, 0]))
        self.frozen = nn.Parameter(torch.randn(8, 4096), requires_grad=False)
        self.average = nn.Parameter(torch.zeros(8, 4096), requires_grad=False)
        self.register_buffer("strided", torch.zeros(16)[::2])

    def forward(self, batch):
        self.strided += batch.mean(0)
        hidden = self.tied(nn.functional.dropout(self.norm(self.first(batch)))) * self.small + self.strided.sin()
        picture = self.convolution(hidden.view(-1, 2, 2, 2)).mean() + (hidden @ (self.frozen + self.average)).mean()
        return picture + (hidden @ self.transposed.t() + self.mask).softmax(1)[:, 0].mean()


def everything():
    """All that is awkward and ordinary. Some tensors change just after the commit, while they may be being copied."""
    from torchdata.stateful_dataloader import StatefulDataLoader

    model, rows = Odd().to(DEVICE), torch.randn(40 * WORLD, 8)
    optimizer = torch.optim.Adam([each for each in model.parameters() if each is not model.small], lr=0.01)
    second = torch.optim.Adam([model.small], lr=0.01)  # The scaler takes no bfloat16.
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, range(3, 3000, 7), 0.99)
    scaler = torch.amp.GradScaler(DEVICE.type, growth_interval=5, growth_factor=1.01)
    sampler = torch.utils.data.DistributedSampler(rows, WORLD, RANK)
    loader = StatefulDataLoader(rows, 4, sampler=sampler, num_workers=1)
    noise, total, numbers = torch.Generator().manual_seed(RANK), torch.zeros((), device=DEVICE), {"epoch": 0}
    losses = numbers["losses"] = []

    def steps():
        while True:
            sampler.set_epoch(numbers["epoch"])
            for batch in loader:
                model.average.data.lerp_(model.first.bias.data[:, None].expand(8, 4096), 0.1)
                model.tied.bias.data.mul_(0.9)
                with torch.no_grad():
                    model.first.bias.clamp_(-0.2, 0.2)
                batch = batch + torch.randn(8, generator=noise) + random.random() + numpy.random.rand()
                model.zero_grad()
                scaler.scale(loss := model(batch.to(DEVICE))).backward()
                scaler.step(optimizer)
                second.step()
                scaler.update()
                scheduler.step()
                total.add_(loss.detach())
                losses.append(loss.item())
                yield
            numbers["epoch"] += 1

    values = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler, "loader": loader}
    return values | {"second": second, "noise": noise, "total": total, "numbers": numbers}, steps


def build():
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    return globals()[sys.argv[1]]()


def digest(values):
    state = [*values["model"].state_dict().values(), values.get("total", torch.zeros(()))]
    state += [tensor for each in values["optimizer"].state.values() for tensor in each.values()]
    shards = (getattr(tensor, "to_local", tensor.detach)().cpu().reshape(-1).contiguous() for tensor in state)
    data = b"".join(shard.double().numpy().tobytes() for shard in shards)
    return hashlib.sha256(data + repr(values.get("numbers")).encode()).hexdigest()


def takes(name):
    path = Path(f"{name}-{RANK}")
    return path.exists() and path.unlink() is None


def must_finish():
    votes = torch.tensor([float(os.path.exists("finish"))], device=DEVICE)
    dist.all_reduce(votes)
    return votes.item()


if BACKEND == "nccl":
    torch.cuda.set_device(DEVICE)
dist.init_process_group(BACKEND)
is_replay = False
values, steps = build()
kept = nccl_supervisor.keep(**values)
say(f"rank {RANK} begins at step {kept.step}, restored: {kept.restored}")
for _ in steps():
    kept.commit()
    if takes("kill"):
        os.kill(os.getpid(), signal.SIGKILL)
    if takes("stick"):
        threading.Event().wait()
    if must_finish():
        break
    time.sleep(0.03)
result, is_replay = digest(values), True
values, steps = build()
for _ in zip(range(kept.step), steps(), strict=False):
    pass
say(f"rank {RANK} has the same bits: {result == digest(values)}")
dist.barrier()
dist.destroy_process_group()
