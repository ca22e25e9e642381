"""A script that saves with torch.distributed.checkpoint, and is safe to restart. docs/recipes.md explains it.

supervisor run --nproc-per-node=2 --max-restarts=3 with_dcp.py runs/first
"""

import os
import shutil
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.nn.parallel import DistributedDataParallel

STEPS = 30
SAVE_EVERY = 5
KEEP = 2


def complete_steps(folder):
    """A save writes .metadata last, so a folder without it was cut short."""
    return sorted(int(path.parent.name.removeprefix("step-")) for path in folder.glob("step-*/.metadata"))


def state_of(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def resume(folder, model, optimizer, group):
    # One rank chooses, since a network file system may show each node another listing.
    chosen = [max(complete_steps(folder), default=0)]
    dist.broadcast_object_list(chosen, src=0, group=group)
    if step := chosen[0]:
        state = state_of(model, optimizer)
        dcp.load(state, checkpoint_id=folder / f"step-{step}", process_group=group)
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    return step


def finish(saving, folder):
    """Old steps go only once a newer one is complete."""
    if saving:
        saving.result()
    for step in complete_steps(folder)[:-KEEP] if dist.get_rank() == 0 else ():
        shutil.rmtree(folder / f"step-{step}")


def main():
    folder = Path(sys.argv[1])
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    # A background save runs collectives of its own, which must not mix with those of the training.
    save_group = dist.new_group(backend="gloo")
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(8, 1).to(device))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    done, saving = resume(folder, model, optimizer, save_group), None
    if dist.get_rank() == 0:
        print(f"starting after step {done}")

    for step in range(done + 1, STEPS + 1):
        generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
        batch = torch.randn(4, 8, generator=generator).to(device)
        optimizer.zero_grad()
        (model(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        if step % SAVE_EVERY == 0:
            finish(saving, folder)
            state = state_of(model, optimizer)
            saving = dcp.async_save(state, checkpoint_id=folder / f"step-{step}", process_group=save_group)

    finish(saving, folder)
    if dist.get_rank() == 0:
        torch.save(model.module.state_dict(), folder / "weights.pt")
    del model  # On Gloo, PyTorch can deadlock if the wrapper outlives its group.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
