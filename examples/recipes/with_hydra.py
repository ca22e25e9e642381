"""A Hydra script that is safe to restart. docs/recipes.md explains it.

supervisor run --nproc-per-node=2 --max-restarts=3 with_hydra.py name=first
"""

import os
from pathlib import Path

import hydra
import torch
import torch.distributed as dist
from hydra.core.hydra_config import HydraConfig
from torch.nn.parallel import DistributedDataParallel


@hydra.main(version_base=None, config_path=".", config_name="with_hydra")
def main(config):
    folder = Path(HydraConfig.get().runtime.output_dir)
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)
    model = torch.nn.Linear(8, 1).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)

    checkpoint, done = folder / "checkpoint.pt", 0
    if checkpoint.exists():
        saved = torch.load(checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        done = saved["step"]
    if dist.get_rank() == 0:
        print(f"starting after step {done}")

    parallel = DistributedDataParallel(model)
    for step in range(done + 1, config.steps + 1):
        generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
        batch = torch.randn(4, 8, generator=generator).to(device)
        optimizer.zero_grad()
        (parallel(batch) - batch.sum(1, keepdim=True)).square().mean().backward()
        optimizer.step()
        if step % config.save_every == 0 and dist.get_rank() == 0:
            draft = checkpoint.with_suffix(".tmp")
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
            draft.replace(checkpoint)

    if dist.get_rank() == 0:
        torch.save(model.state_dict(), folder / "weights.pt")
    del parallel  # On Gloo, PyTorch can deadlock if the wrapper outlives its group.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
