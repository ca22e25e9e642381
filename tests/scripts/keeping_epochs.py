"""Hugging Face's Trainer with a model that is no PreTrainedModel, for more epochs than any test waits for."""

import gc

gc.disable()  # It takes a third of the time of the imports.

from rig import RANK, say, torch  # noqa: E402
from transformers import Trainer, TrainerCallback, TrainingArguments  # noqa: E402

import nccl_supervisor  # noqa: E402


class Model(torch.nn.Linear):
    def forward(self, rows):
        return {"loss": super().forward(rows).square().mean()}


class Announce(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        say(f"rank {RANK} begins at step {state.global_step}")


quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "report_to": "none"}
arguments = TrainingArguments("output", num_train_epochs=1_000_000, use_cpu=True, ddp_backend="gloo", **quiet)
trainer = Trainer(Model(4, 1), arguments, train_dataset=[{"rows": torch.ones(4)}] * 64, callbacks=[Announce()])
trainer.train(resume_from_checkpoint=nccl_supervisor.keep_trainer(trainer))
