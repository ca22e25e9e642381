"""A Lightning script that is safe to restart. docs/recipes.md explains it.

supervisor run --nproc-per-node=2 --max-restarts=3 with_lightning.py runs/first
"""

import os
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.io import TorchCheckpointIO


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(8, 1)

    def on_train_start(self):
        self.print(f"starting after step {self.global_step}")

    def training_step(self, batch):
        return (self.layer(batch) - batch.sum(1, keepdim=True)).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class AtomicCheckpointIO(TorchCheckpointIO):
    """Lightning drafts a file in the temporary folder. From another file system, the move is a copy that can be cut."""

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        super().save_checkpoint(checkpoint, f"{path}.tmp", storage_options)
        os.replace(f"{path}.tmp", path)


def main():
    folder = Path(sys.argv[1])
    lightning.seed_everything(0)
    data, model = torch.randn(40, 8), Model()
    trainer = lightning.Trainer(
        strategy="ddp",
        devices=int(os.environ["LOCAL_WORLD_SIZE"]),
        num_nodes=int(os.environ["GROUP_WORLD_SIZE"]),
        max_epochs=6,
        # By default each attempt would get a new lightning_logs/version_N, with no checkpoint in it.
        callbacks=[ModelCheckpoint(dirpath=folder, save_last=True, enable_version_counter=False)],
        plugins=[AtomicCheckpointIO()],
        default_root_dir=folder,
        enable_progress_bar=False,
    )
    trainer.fit(model, torch.utils.data.DataLoader(data, batch_size=4, shuffle=True), ckpt_path="last")
    if trainer.is_global_zero:
        torch.save(model.state_dict(), folder / "weights.pt")


if __name__ == "__main__":
    main()
