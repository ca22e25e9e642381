"""An ordinary Hugging Face Trainer script, with a small GPT-2 that needs no download."""

import sys

import torch
from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

folder = sys.argv[1]
set_seed(0)
model = GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=1, n_head=2))
tokens = torch.randint(64, (256, 16))
arguments = TrainingArguments(
    folder,
    max_steps=30,
    save_steps=5,
    per_device_train_batch_size=4,
    learning_rate=1e-3,
    use_cpu=True,
    ddp_backend="gloo",
    disable_tqdm=True,
    report_to="none",
)
trainer = Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in tokens])
trainer.train(resume_from_checkpoint=get_last_checkpoint(folder))
if trainer.is_world_process_zero():
    torch.save({"model": model.state_dict()}, f"{folder}/final.pt")
torch.distributed.destroy_process_group()
