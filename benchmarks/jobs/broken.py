"""broken.py BACKEND: trains with keep(), and in each attempt has the next fault of `plan.json`.

After a restore and after every step, each rank appends a digest of its state to a file. With no plan it trains as many
steps as `steps` says, to give the digests that are right.
"""

from stamps import RANK  # noqa: I001

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"

import torch
import torch._dynamo
import torch.distributed as dist
from torch import nn

import nccl_supervisor

device, width = ("cuda", 2048) if sys.argv[1] == "nccl" else ("cpu", 512)
plan, attempt = json.loads(Path("plan.json").read_text()), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
fault = plan[attempt] if attempt < len(plan) and plan[attempt]["rank"] == RANK else None


def go_wrong_soon() -> None:
    global fault
    assert fault
    kind, delay_s, fault = fault["kind"], fault["delay_s"], None
    if kind == "lock":
        signal.signal(signal.SIGALRM, lambda *_: threading.Event().wait())
        signal.setitimer(signal.ITIMER_REAL, delay_s + 1e-6)
    else:
        threading.Timer(delay_s, os.kill, (os.getpid(), signal.SIGKILL if kind == "kill" else signal.SIGSTOP)).start()


class Trigger:
    """Notices that a snapshot begins."""

    is_armed = False

    def state_dict(self) -> dict[str, object]:
        if self.is_armed and fault and fault["during"] == "snapshot":
            go_wrong_soon()
        return {}

    def load_state_dict(self, state: object) -> None:
        pass


def note_digest() -> None:
    state = [*model.state_dict().values(), *(each for own in optimizer.state.values() for each in own.values())]
    sums = torch.stack([each.reshape(-1).view(torch.int32).sum().to(device) for each in state]).tolist()
    os.write(digests, f"{RANK} {kept.step} {hash((*sums, *scheduler.get_last_lr()))}\n".encode())


torch.use_deterministic_algorithms(True)
torch.manual_seed(RANK)
dist.init_process_group(sys.argv[1])
with torch.device(device):
    layers = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(), nn.Linear(width, width))
model = nn.parallel.DistributedDataParallel(layers)
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9999)
digests, trigger = os.open("digests", os.O_WRONLY | os.O_CREAT | os.O_APPEND), Trigger()
if fault and fault["during"] == "restore":
    go_wrong_soon()
kept = nccl_supervisor.keep(model=model, optimizer=optimizer, scheduler=scheduler, trigger=trigger)
if kept.restored:
    note_digest()
first, last = kept.step, int(Path("steps").read_text()) if not plan else kept.step + 20
while attempt < len(plan) or kept.step < last:
    optimizer.zero_grad()
    model(torch.randn(8, width, device=device)).sub(1).square().mean().backward()
    optimizer.step()
    scheduler.step()
    kept.commit()
    note_digest()
    if plan:
        time.sleep(0.02)
    if fault and kept.step >= first + fault["after_steps"]:
        trigger.is_armed = True
        if fault["during"] == "training":
            go_wrong_soon()
dist.destroy_process_group()
