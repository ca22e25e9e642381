"""Faults that make no noise, and healthy jobs that look like them. Rank 1 is the culprit.

A story trains until the file `enough` is there. Its fault comes only in the first attempt, unless AGAIN is set.
"""

import contextlib
import copy
import itertools
import math
import os
import sys
import time
from pathlib import Path

from rig import BACKEND, DEVICE, RANK, WORLD, dist, ones, play, say, start, start_and_be_seen, torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import nccl_supervisor

FAULT_STEP = 60
STEP_S = 0.02
IS_FAULTY = RANK == 1 and (os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" or "AGAIN" in os.environ)


def steps(first=1):
    """Counted as `kept.step` is after their commits."""
    for step in itertools.count(first):
        enough = ones(1) * Path("enough").exists()
        dist.all_reduce(enough)
        if enough.item():
            return
        time.sleep(STEP_S)
        yield step


def layers(*more):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), *more, nn.Tanh(), nn.Linear(8, 1)).to(DEVICE)


def batch(length=4):
    return torch.randn(length, 8, generator=torch.Generator().manual_seed(time.monotonic_ns())).to(DEVICE)


class Trainer:
    def __init__(self, *, keeps_wrapper=True):
        start()
        self.model = DistributedDataParallel(layers())
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01, momentum=0.5)
        model = self.model if keeps_wrapper else self.model.module
        self.kept = nccl_supervisor.keep(model=model, optimizer=self.optimizer)
        say(f"rank {RANK} begins at step {self.kept.step}")

    def steps(self):
        for step in steps(self.kept.step + 1):
            yield step, IS_FAULTY and step == FAULT_STEP
            if step == FAULT_STEP * 2:
                say(f"rank {RANK} is well past the fault")

    def learn(self, model=None, factor=1.0, *, skips=False):
        loss = (model or self.model)(batch()).square().mean() * factor
        self.optimizer.zero_grad()
        loss.backward()
        if not skips:
            self.optimizer.step()
        return loss


# Collectives that return


def _wrong_once(call):
    trainer = Trainer()
    for _, is_due in trainer.steps():
        trainer.learn()
        call(is_due)
        trainer.kept.commit()


def wrong_dtype():
    _wrong_once(lambda is_due: dist.all_reduce(ones(dtype=torch.int32 if is_due else torch.float32)))  # wrong


def wrong_long_before_a_read():
    from nccl_supervisor.ncclext.checks import schedule

    schedule.SHORTEST_S = 1e9
    wrong_dtype()


def wrong_when_told():
    trainer, called_at = Trainer(), None
    for _ in trainer.steps():
        is_due = RANK == 1 and called_at is None and Path("mismatch").exists()
        dist.all_reduce(ones(dtype=torch.int32 if is_due else torch.float32))
        called_at = time.monotonic() if is_due else called_at
        if called_at and time.monotonic() - called_at > 5:  # A young job reads every 1.5 or 3 s.
            called_at = math.inf
            say("it has been read")


def wrong_size():
    """Gloo lets a root send too little, and NCCL lets a rank receive too little."""
    root = 1 if BACKEND == "gloo" else 2
    _wrong_once(lambda is_due: dist.broadcast(ones(252 if is_due else 256), root))  # wrong


def wrong_operator():
    _wrong_once(lambda is_due: dist.all_reduce(ones(), dist.ReduceOp.MAX if is_due else dist.ReduceOp.SUM))  # wrong


def wrong_root():
    _wrong_once(lambda is_due: dist.broadcast(ones(), 1 if is_due else 0))  # wrong


def wrong_in_every_fast_step():
    """It begins when the job is no longer young, and each read finds the recorder overwritten."""
    start()
    began_at, is_time, tensors = time.monotonic(), ones(1), [ones(), ones(dtype=torch.int32)]
    while not Path("enough").exists():
        dist.broadcast(is_time.fill_(time.monotonic() - began_at > 7), 0)
        dist.all_reduce(tensors[RANK == 1 and bool(is_time.item())])


def wrong_in_a_short_job():
    start_and_be_seen()
    dist.all_reduce(ones(dtype=torch.int32 if RANK == 1 else torch.float32))
    for _ in range(40):
        dist.all_reduce(ones())


# Replicas


def bypasses_ddp():
    trainer = Trainer(keeps_wrapper=False)
    for step, _ in trainer.steps():
        trainer.learn(trainer.model.module if step == FAULT_STEP else None)
        trainer.kept.commit()


def skips_a_step():
    trainer = Trainer()
    for _, is_due in trainer.steps():
        trainer.learn(skips=is_due)
        trainer.kept.commit()


def flips_a_bit():
    trainer = Trainer()
    for _, is_due in trainer.steps():
        trainer.learn()
        if is_due:
            trainer.model.module[2].weight.data.view(torch.int32)[0, 3] ^= 1 << 12
        trainer.kept.commit()


def hsdp_drifts():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    start()
    model = fully_shard(layers(), mesh=init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("replicas", "shards")))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    kept = nccl_supervisor.keep(model=model, optimizer=optimizer)
    for step in steps():
        optimizer.zero_grad()
        model(batch()).square().mean().backward()
        if not (IS_FAULTY and step == FAULT_STEP):
            optimizer.step()
        kept.commit()


# Numbers that are not finite


def nan_in_the_loss():
    trainer = Trainer()
    for _, is_due in trainer.steps():
        trainer.kept.commit(loss=trainer.learn(factor=math.nan if is_due else 1.0))


def nan_without_a_loss():
    trainer = Trainer()
    for _, is_due in trainer.steps():
        trainer.learn(factor=math.inf if is_due else 1.0)
        trainer.kept.commit()


def skips_every_step_for_its_loss():
    trainer = Trainer()
    for step, _ in trainer.steps():
        loss = trainer.learn(skips=step >= FAULT_STEP)
        trainer.kept.commit(loss=math.inf if RANK == 1 and step >= FAULT_STEP else loss.item())


def slows_down():
    trainer = Trainer()
    for _ in trainer.steps():
        time.sleep(0.3 if RANK == 1 and Path("slow").exists() else 0.05)
        trainer.learn()
        trainer.kept.commit()
        say(f"rank {RANK} did step {trainer.kept.step}")


# Healthy


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mask", torch.tensor([0.0] * 7 + [-math.inf]))
        self.learned_mask = nn.Parameter(self.mask.clone())

    def forward(self, x):
        return (x + self.mask + self.learned_mask).softmax(-1)


def _lookalikes():
    """By name: a model, its optimizer, and what it does in a step."""
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local
    from torch.distributed.optim import ZeroRedundancyOptimizer

    def made(*more, optimizer=torch.optim.SGD, prepare=lambda _: None, **options):
        prepare(module := layers(*more))
        return (model := DistributedDataParallel(module, **options)), optimizer(model.parameters(), lr=0.01)

    def learn(model, optimizer, context=contextlib.nullcontext):
        optimizer.zero_grad()
        with context():
            model(batch()).square().mean().backward()
        optimizer.step()

    def accumulates(model, optimizer, _step):
        optimizer.zero_grad()
        with model.no_sync():
            model(batch()).sum().backward()
        model(batch()).sum().backward()
        optimizer.step()

    def averages_now_and_then(model, optimizer, step):
        learn(model, optimizer, model.no_sync)
        for parameter in model.parameters() if step % 7 == 0 else ():
            dist.all_reduce(parameter.data.div_(WORLD))

    def joins(model, optimizer, step):
        with model.join():
            for _ in range(1 + (RANK + step) % 2):
                learn(model, optimizer)

    def plain(model, optimizer, _step):
        learn(model, optimizer)

    def ignore(module):
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(module, ["0.weight", "0.bias"])

    hooked = made()
    hooked[0].register_comm_hook(local.PostLocalSGDState(None, dist.new_subgroups(1)[0], 3), local.post_localSGD_hook)
    return {
        "batch_norm": (*made(nn.BatchNorm1d(8), broadcast_buffers=False), accumulates),
        "masks": (*made(Masked()), plain),
        "zero": (*made(optimizer=lambda some, lr: ZeroRedundancyOptimizer(some, torch.optim.Adam, lr=lr)), plain),
        "experts": (*made(prepare=ignore), plain),
        "post_local": (*hooked, plain),
        "local": (*made(), averages_now_and_then),
        "joined": (*made(optimizer=torch.optim.Adam), joins),
    }


def _uneven_exchanges(step, pair):
    sizes = [1 + (RANK + peer + step) % 3 for peer in range(WORLD)]
    dist.all_to_all_single(ones(sum(sizes)), ones(sum(sizes)), sizes, sizes)
    dist.all_gather_object([None] * WORLD, "x" * (RANK * step % 50))
    if RANK > 0:
        dist.recv(ones(RANK), RANK - 1)
    if RANK < WORLD - 1:
        dist.send(ones(RANK + 1), RANK + 1)
    if RANK < 2:
        dist.broadcast(ones(step % 5 + 1), group=pair, **({"src": 1} if RANK else {"group_src": 1}))
    dist.reduce(ones(), step % WORLD, dist.ReduceOp.MAX)


def healthy_until_told():
    """Then it goes wrong, which shows that the checks were running."""
    start()
    others, pair = _lookalikes(), dist.new_group([0, 1])
    model, scaler = DistributedDataParallel(layers()), torch.amp.GradScaler(DEVICE.type, init_scale=2.0**30)
    optimizer, average = torch.optim.SGD(model.parameters(), lr=0.01), copy.deepcopy(model.module)
    stage = nn.Linear(RANK + 1, RANK + 2).to(DEVICE)
    models = {name: each[0] for name, each in others.items()}
    kept = nccl_supervisor.keep(model=model, optimizer=optimizer, scaler=scaler, average=average, stage=stage, **models)
    for step in steps():
        for other, its_optimizer, does in others.values():
            does(other, its_optimizer, step)
        _uneven_exchanges(step, pair)
        with torch.autocast(DEVICE.type, torch.float16):
            loss = model(batch(4 + step)).float().square().mean() * (math.inf if (step + RANK) % 9 == 0 else 1)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update(2.0**30 if step % 4 == 0 else 8.0)
        average[0].bias.data += RANK
        if step % 10 == 0 and RANK == 0:
            with torch.no_grad():
                model.module(batch())
        if RANK == 1 and Path("drift").exists():
            model.module[0].bias.data += 1
        if step % 10 == 0:
            say(f"rank {RANK} did step {step}")
        dist.all_reduce(ones(dtype=torch.int32 if RANK == 2 and Path("mismatch").exists() else torch.float32))
        kept.commit(loss=loss)


def _refused_calls(ranks):
    """Rank 0 is idle at most reads, and the others are not."""
    start()
    if RANK in ranks:
        with contextlib.suppress(RuntimeError):
            dist.all_gather([ones(1)], ones())
    for size in range(1, 8):
        for _ in range(4):
            dist.all_reduce(ones(size))
        time.sleep(0.2 if RANK else 0.6)


def all_make_a_refused_call():
    """The wrong collective shows that they are still compared."""
    _refused_calls(range(WORLD))
    dist.all_reduce(ones(dtype=torch.int32 if RANK == 1 else torch.float32))


def one_makes_a_refused_call():
    _refused_calls([1])


def makes_its_group_again():
    """Rank 0 alone has the short-lived groups for longer than a poll."""
    for fold in range(1, 6):
        for is_short in (True, False):
            dist.init_process_group(BACKEND, f"file://{Path.cwd()}/{fold}{is_short}", rank=RANK, world_size=WORLD)
            for _ in range(1 if is_short else 12):
                dist.all_reduce(ones(fold))
                time.sleep(0.3 * (RANK == 0) if is_short else 0.08)
            if fold == 5 and not is_short:
                dist.all_reduce(ones(dtype=torch.int32 if RANK == 1 else torch.float32))
                return
            dist.destroy_process_group()


# CUDA graphs


def _captured():
    start()
    gradient, graph = ones(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph):
        dist.all_reduce(gradient.fill_(1))
    return gradient, graph


def _replay(instead, *, also=lambda: None):
    gradient, graph = _captured()
    for step in range(40):
        if step == 20 and RANK == 1 and instead():
            return
        graph.replay()
        also()
        gradient[0].item()  # waits


def hangs_beside_a_graph():
    _replay(lambda: time.sleep(1e6))  # culprit


def hangs_beside_a_graph_and_a_call():
    _replay(lambda: time.sleep(1e6), also=lambda: dist.all_reduce(ones()))  # culprit


def leaves_a_graph():
    _replay(sys.exit)


def hangs_beside_a_compiled_step():
    import torch.distributed._functional_collectives as functional

    @torch.compile(mode="reduce-overhead")
    def train(weights):
        return functional.all_reduce(weights * 2, "sum", dist.group.WORLD) + 1

    start()
    for step in range(40):
        if step == 20 and RANK == 1:
            time.sleep(1e6)  # culprit
        train(ones())[0].item()


def long_kernels_beside_graphs():
    """Each lasts for longer than the hang timeout."""
    gradient, graph = _captured()

    def long_kernel():
        torch.cuda._sleep(int(6 * 2e9))

    for busy in ("rank 1", "rank 0 alone"):
        graph.replay()
        gradient[0].item()
        if busy == "rank 1":
            if RANK == 1:
                long_kernel()
            graph.replay()
        elif RANK == 0:
            long_kernel()
        else:
            time.sleep(7)
        gradient[0].item()
    if RANK == 0:  # Its numbers are then ahead of those of the ranks that only replay.
        dist.all_reduce(ones())
    else:
        graph.replay()
    for size in range(1, 60):
        dist.all_reduce(ones(size))
        time.sleep(0.05)
    del graph


play(globals())
