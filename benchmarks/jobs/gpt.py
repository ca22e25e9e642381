"""gpt.py BACKEND BATCHES STORY: a GPT of 302M parameters with AdamW, and so 3.6 GB of state. On Gloo it is tiny.

A step is BATCHES batches, with a `loss.item()` early in it and another just before the commit. The stories:

- `keep`: trains with keep().
- `turns`: the same, but in every other turn of a few seconds no snapshot is taken.
- `checkpoint`: resumes from a checkpoint of its own, which it writes at the start. It also times `dcp.async_save`.
"""

import stamps  # noqa: F401, I001

import contextlib
import json
import os
import sys
import time
from collections.abc import Iterator


def log(event: str, **facts: object) -> None:
    with open("events.jsonl", "a") as file:
        file.write(json.dumps({"event": event, "at": time.monotonic(), "pid": os.getpid(), **facts}) + "\n")


log("first line")

import torch  # noqa: E402
import torch._dynamo  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402

import nccl_supervisor  # noqa: E402

TURN_S = 4.0
backend, batches, story = sys.argv[1], int(sys.argv[2]), sys.argv[3]
device, width, depth, shape = ("cuda", 1024, 24, (16, 1024)) if backend == "nccl" else ("cpu", 256, 4, (2, 64))


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.before_attention, self.before_mlp = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.mlp = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        heads = self.qkv(self.before_attention(x)).unflatten(2, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.out(nn.functional.scaled_dot_product_attention(*heads, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(self.before_mlp(x))


@contextlib.contextmanager
def timed(event: str) -> Iterator[None]:
    began = time.monotonic()
    yield
    if device == "cuda":
        torch.cuda.synchronize()
    log(event, seconds=time.monotonic() - began)


def train_one_step() -> None:
    for batch in range(batches):
        with contextlib.nullcontext() if batch == batches - 1 else model.no_sync():
            with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
                loss = model(torch.randn(*shape, width, device=device)).square().mean()
            if batch == 0:
                loss.item()
            loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    loss.item()


def own_checkpoint() -> int:
    if os.path.exists("checkpoint.pt"):
        with timed("torch.load"):
            state = torch.load("checkpoint.pt", map_location=device)
            model.load_state_dict(state["model"])
            optimizer.load_state_dict(state["optimizer"])
        return 1
    import torch.distributed.checkpoint as dcp

    train_one_step()
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    with timed("torch.save"):
        torch.save(state, "checkpoint.pt")
    on_host = dist.new_group(backend="gloo")
    for _ in range(2):
        with timed("dcp.async_save"):
            saving = dcp.async_save(state, checkpoint_id="dcp", process_group=on_host)
        saving.result()
    return 1


log("imported")
with timed("group"):
    dist.init_process_group(backend)
    dist.all_reduce(torch.zeros(1, device=device))
with timed("model"):
    with torch.device(device):
        model = nn.Sequential(*(Block() for _ in range(depth)))
    model = nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
with timed("keep"):
    kept = nccl_supervisor.keep(model=model, optimizer=optimizer)
if story == "checkpoint":
    kept.step = own_checkpoint()
log("begins", step=kept.step, restored=kept.restored)

turn, turn_began = 0, time.monotonic()
while True:
    train_one_step()
    if story == "turns" and (turn or os.path.exists("go")) and time.monotonic() - turn_began > TURN_S:
        turn, turn_began = turn + 1, time.monotonic()
    began = time.monotonic()
    kept.commit(resumable=turn % 2 == 0)
    log("step", step=kept.step, turn=turn, commit_s=time.monotonic() - began)
