"""An ordinary Lightning script, which starts its second rank itself. That one gets stuck at its third step."""

import gc
import threading

gc.disable()  # It takes a third of the time of the imports.

import lightning  # noqa: E402
import torch  # noqa: E402


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        if self.global_rank == 1 and index == 3:
            threading.Event().wait()
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", barebones=True, max_epochs=1)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(64, 4)))
