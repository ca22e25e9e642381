"""A GPT under DDP, on the backend that the first argument names. To import this makes the group."""

import sys

import torch
import torch.distributed as dist
from torch import nn

backend = sys.argv[1]
device = "cuda" if backend == "nccl" else "cpu"
dist.init_process_group(backend)
# On a GPU, the blocks of GPT-2 small.
width, heads, layers, context, batch = (768, 12, 12, 1024, 8) if device == "cuda" else (64, 8, 2, 32, 16)
block = nn.TransformerEncoderLayer(width, heads, 4 * width, dropout=0.0, batch_first=True, norm_first=True)
blocks = nn.TransformerEncoder(block, layers, enable_nested_tensor=False)
embedding, head = nn.Embedding(256, width), nn.Linear(width, 256)
mask = nn.Transformer.generate_square_subsequent_mask(context, device=device)
tokens = torch.randint(256, (batch, context + 1), device=device)


class Gpt(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.blocks, self.head = embedding, blocks, head

    def forward(self, inputs: torch.Tensor) -> torch.Tensor:
        return self.head(self.blocks(self.embedding(inputs), mask=mask, is_causal=True))


model = nn.parallel.DistributedDataParallel(Gpt().to(device))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)


def train_one_step() -> torch.Tensor:
    with torch.autocast("cuda", torch.bfloat16, enabled=device == "cuda"):
        loss = nn.functional.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), tokens[:, 1:].flatten())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    loss.item()
    return loss
