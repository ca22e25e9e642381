"""Healthy jobs made of torch's own parts, whose ranks differ by right.

Each ends with one wrong collective of rank 1, which shows that the checks were running.
"""

import time

from rig import BACKEND, DEVICE, RANK, WORLD, dist, ones, play, start, torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import nccl_supervisor

STEPS = 40
MICROBATCHES = 4


def _train(model, backward):
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    kept = nccl_supervisor.keep(model=model, optimizer=optimizer)
    torch.manual_seed(RANK)
    while kept.step < STEPS:
        optimizer.zero_grad()
        loss = backward(kept.step)
        optimizer.step()
        time.sleep(0.05)
        kept.commit(loss=loss)
    dist.all_reduce(ones(dtype=torch.int32 if RANK == 1 else torch.float32))


def _train_on_uneven_batches(model):
    def backward(step):
        loss = model(torch.randn(2 + (RANK + step) % 3, 32, device=DEVICE)).square().mean()
        loss.backward()
        return loss

    _train(model, backward)


def _pipeline(schedule_name, *, stages_of, replicas=1):
    from torch.distributed import pipelining
    from torch.distributed.device_mesh import init_device_mesh

    start()
    mesh = init_device_mesh(DEVICE.type, (WORLD // replicas, replicas), mesh_dim_names=("pipe", "data"))
    own = stages_of[mesh["pipe"].get_local_rank()]
    count, modules, stages = sum(map(len, stages_of)), nn.ModuleList(), []
    for index in own:
        module = nn.Linear(4 + index, 5 + index).to(DEVICE)
        modules.append(
            DistributedDataParallel(module, process_group=mesh["data"].get_group()) if replicas > 1 else module
        )
        examples = {
            "input_args": torch.zeros(2, 4 + index, device=DEVICE, requires_grad=index > 0),
            "output_args": torch.zeros(2, 5 + index, device=DEVICE, requires_grad=True),
        }
        group = mesh["pipe"].get_group()
        stages.append(pipelining.PipelineStage(modules[-1], index, count, DEVICE, group=group, **examples))
    make = getattr(pipelining, schedule_name)
    schedule = make(stages if len(stages) > 1 else stages[0], MICROBATCHES, loss_fn=nn.functional.mse_loss)

    def backward(_step):
        losses, rows = [], 2 * MICROBATCHES
        inputs = [torch.randn(rows, 4, device=DEVICE)] if 0 in own else []
        at_the_end = {"target": torch.randn(rows, 4 + count, device=DEVICE), "losses": losses}
        schedule.step(*inputs, **at_the_end if count - 1 in own else {})
        return losses[0] if losses else None

    _train(modules, backward)


def pipeline_1f1b():
    _pipeline("Schedule1F1B", stages_of=[[0], [1], [2]])


def pipeline_of_replicas():
    _pipeline("ScheduleGPipe", stages_of=[[0], [1]], replicas=2)


def pipeline_interleaved():
    _pipeline("ScheduleInterleaved1F1B", stages_of=[[0, 2], [1, 3]])


def pipeline_zero_bubble():
    _pipeline("ScheduleZBVZeroBubble", stages_of=[[0, 3], [1, 2]])


def sync_batch_norm():
    start()
    layers = nn.Sequential(nn.Linear(32, 4), nn.SyncBatchNorm(4), nn.Linear(4, 1)).to(DEVICE)
    _train_on_uneven_batches(DistributedDataParallel(layers))


def compressed_gradients():
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

    start()
    model = DistributedDataParallel(nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 1)).to(DEVICE))
    model.register_comm_hook(power.PowerSGDState(None, start_powerSGD_iter=2), power.powerSGD_hook)
    _train_on_uneven_batches(model)


def unused_parameters():
    class Branches(nn.ModuleList):
        def forward(self, batch):
            return self[len(batch) % len(self)](batch)

    start()
    branches = Branches(nn.Linear(32, 1) for _ in range(4)).to(DEVICE)
    _train_on_uneven_batches(DistributedDataParallel(branches, find_unused_parameters=True))


if BACKEND == "nccl":
    torch.cuda.set_device(DEVICE)  # A mesh would choose the GPU by the rank.
play(globals())
