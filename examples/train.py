"""Trains a small character-level GPT with DDP, and resumes from memory or else from its last checkpoint.

    supervisor run --nproc-per-node=2 --max-restarts=3 train.py

Only the lines with `kept` are specific to the supervisor. Three habits make any script safe to restart: it writes
checkpoints atomically, it resumes from the last one, and each batch depends only on the step and the rank.
"""

import argparse
import os
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import nccl_supervisor

CONTEXT = 32
BATCH = 16
VOCABULARY = 256


class TinyGPT(nn.Module):
    def __init__(self, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(VOCABULARY, width)
        self.positions = nn.Parameter(torch.zeros(CONTEXT, width))
        block = nn.TransformerEncoderLayer(width, 4, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
        self.blocks = nn.TransformerEncoder(block, layers, enable_nested_tensor=False)
        self.head = nn.Linear(width, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        mask = nn.Transformer.generate_square_subsequent_mask(CONTEXT, device=tokens.device)
        hidden = self.blocks(self.tokens(tokens) + self.positions, mask=mask, is_causal=True)
        return self.head(hidden)


def batch(text: torch.Tensor, step: int) -> tuple[torch.Tensor, torch.Tensor]:
    generator = torch.Generator().manual_seed(step * dist.get_world_size() + dist.get_rank())
    starts = torch.randint(len(text) - CONTEXT - 1, (BATCH, 1), generator=generator)
    window = text[starts + torch.arange(CONTEXT + 1)]
    return window[:, :-1], window[:, 1:]


def save_checkpoint(path: Path, state: dict[str, object]) -> None:
    draft = path.with_suffix(".tmp")
    torch.save(state, draft)
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--save-every", type=int, default=25)
    parser.add_argument("--checkpoint", type=Path, default=Path("checkpoint.pt"))
    options = parser.parse_args()

    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    is_first = dist.get_rank() == 0

    # Python's own reference manual: half a megabyte of English that every machine has.
    text = torch.tensor(list("".join(topics.values()).encode()), device=device)
    torch.manual_seed(0)
    model = TinyGPT().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    parallel = DistributedDataParallel(model)
    kept = nccl_supervisor.keep(model=model, optimizer=optimizer)
    if not kept.restored and options.checkpoint.exists():
        saved = torch.load(options.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        kept.step = saved["step"]
    if is_first and kept.step:
        print(f"resuming after step {kept.step}, from {'memory' if kept.restored else 'the checkpoint'}")

    for step in range(kept.step + 1, options.steps + 1):
        inputs, targets = batch(text, step)
        loss = nn.functional.cross_entropy(parallel(inputs).flatten(0, 1), targets.flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if is_first and (step % options.save_every == 0 or step == options.steps):
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            save_checkpoint(options.checkpoint, state)
            print(f"step {step}: loss {loss.item():.3f}, saved")
        kept.commit()

    del parallel  # On Gloo, PyTorch can deadlock if the wrapper outlives its group.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
