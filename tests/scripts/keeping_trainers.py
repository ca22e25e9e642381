"""As keeping.py, for Hugging Face's Trainer and for Lightning."""

import gc
import os
import signal
import sys
import time
from pathlib import Path

from rig import BACKEND, DEVICE, RANK, dist, say, torch

import nccl_supervisor

gc.disable()  # It takes a third of the time of the imports.
os.environ["LOCAL_RANK"] = "0" if BACKEND == "nccl" else os.environ["LOCAL_RANK"]


def is_last(step, steps):
    """Called after each step. Without `steps` this is the run that keeps, and that the test breaks."""
    if steps:
        return step == steps
    if Path(f"kill-{RANK}").exists():
        Path(f"kill-{RANK}").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.03)
    votes = torch.tensor([float(os.path.exists("finish"))], device=DEVICE)
    dist.all_reduce(votes)
    return bool(votes.item())


def hugging_face(steps):
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments, set_seed

    class Control(TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            if not steps:
                say(f"rank {RANK} begins at step {state.global_step}")

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = is_last(state.global_step, steps)

    set_seed(0)
    config = GPT2Config(vocab_size=64, n_positions=8, n_embd=16, n_layer=1, n_head=2, attn_implementation="eager")
    model, rows = GPT2LMHeadModel(config), [{"input_ids": row, "labels": row} for row in torch.randint(64, (110, 8))]
    arguments = TrainingArguments(
        "output",
        max_steps=10_000,
        warmup_steps=50,
        save_strategy="no",
        logging_steps=5,
        per_device_train_batch_size=4,
        gradient_accumulation_steps=2,
        learning_rate=1e-3,
        use_cpu=BACKEND == "gloo",
        fp16=BACKEND == "nccl",
        ddp_backend=BACKEND,
        ddp_find_unused_parameters=False,
        disable_tqdm=True,
        report_to="none",
    )
    trainer = Trainer(model, arguments, train_dataset=rows, callbacks=[Control()])
    trainer.train(resume_from_checkpoint=None if steps else nccl_supervisor.keep_trainer(trainer))
    logged = torch.tensor([entry["step"] for entry in trainer.state.log_history])
    return trainer.state.global_step, [*model.state_dict().values(), logged]


def lightning_with(make_loader, steps):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
            self.average = torch.zeros(1)

        def on_train_start(self):
            if not steps:
                say(f"rank {RANK} begins at step {self.global_step}")

        def training_step(self, batch, index):
            return (self.layers(batch) - batch.sum(1, keepdim=True)).square().mean()

        def validation_step(self, batch, index):
            self.log("error", self.training_step(batch, index), sync_dist=True)

        def on_train_batch_end(self, outputs, batch, index):
            self.average = self.average.lerp(self.layers[2].bias.detach().cpu(), 0.1)
            if index % 2:
                self.trainer.should_stop = is_last(self.global_step, steps)

        def on_save_checkpoint(self, checkpoint):
            checkpoint["average"] = self.average

        def on_load_checkpoint(self, checkpoint):
            self.average = checkpoint["average"]

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.9, patience=0, threshold=0.9)
            warm_up = torch.optim.lr_scheduler.LinearLR(optimizer, total_iters=500)
            return [optimizer], [{"scheduler": plateau, "monitor": "error"}, {"scheduler": warm_up, "interval": "step"}]

    torch.manual_seed(RANK)
    model, rows = Model(), torch.randn(96, 4)
    trainer = lightning.Trainer(
        accelerator=DEVICE.type,
        strategy=lightning.pytorch.strategies.DDPStrategy(parallel_devices=[DEVICE] * 2 if BACKEND == "nccl" else None),
        devices=1 if BACKEND == "nccl" else 2,
        max_epochs=10_000,
        accumulate_grad_batches=2,
        callbacks=[] if steps else [nccl_supervisor.keep_callback()],
        use_distributed_sampler=make_loader is not plain_loader,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        logger=False,
    )
    trainer.fit(model, make_loader(rows), torch.utils.data.DataLoader(rows[:8], 4))
    return trainer.global_step, [*model.state_dict().values(), model.average]


def plain_loader(rows):
    return torch.utils.data.DataLoader(rows, 4, shuffle=True)


def lightning(steps):
    return lightning_with(plain_loader, steps)


def lightning_with_wrapped_sampler(steps):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return lightning_with(lambda rows: StatefulDataLoader(rows, 4, shuffle=True), steps)


def lightning_with_stateful_loader(steps):
    from torchdata.stateful_dataloader import StatefulDataLoader

    shared_out = torch.utils.data.DistributedSampler
    return lightning_with(lambda rows: StatefulDataLoader(rows, 4, sampler=shared_out(rows, 2, RANK)), steps)


story = globals()[sys.argv[1]]
steps, result = story(None)
say(f"rank {RANK} has the same bits: {all(map(torch.equal, result, story(steps)[1]))}")
dist.barrier()
dist.destroy_process_group()
