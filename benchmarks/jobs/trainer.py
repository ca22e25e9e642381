"""trainer.py BACKEND: a Hugging Face Trainer job on a small GPT-2. Once the file `go` appears, rank 1 is killed."""

from stamps import RANK, RESTARTED, stamp  # noqa: I001

import os
import signal
import sys
import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments
from transformers.trainer_utils import get_last_checkpoint

stamp("imported")
os.environ["LOCAL_RANK"] = "0" if sys.argv[1] == "nccl" else os.environ["LOCAL_RANK"]  # All share one GPU.


class Faults(TrainerCallback):
    def on_step_end(self, args: object, state: object, control: object, **_: object) -> None:
        stamp("first step")
        time.sleep(0.1)
        if RANK == 1 and os.path.exists("go") and not RESTARTED and getattr(state, "global_step", 0) % 20 == 10:
            stamp("fault")
            os.kill(os.getpid(), signal.SIGKILL)


model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2))
rows = [{"input_ids": row, "labels": row} for row in torch.randint(64, (256, 16))]
arguments = TrainingArguments(
    ".", max_steps=10**6, save_steps=20, use_cpu=sys.argv[1] == "gloo", ddp_backend=sys.argv[1], report_to="none"
)
Trainer(model, arguments, train_dataset=rows, callbacks=[Faults()]).train(get_last_checkpoint("."))
