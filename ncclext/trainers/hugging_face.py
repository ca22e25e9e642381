"""Kept state for Hugging Face's Trainer.

Trainer takes its step and data position only from a folder, so it is given one that holds nothing else. It builds its
scheduler and wraps its optimizer inside `train`, so their states wait for our callback.
"""

from __future__ import annotations

import dataclasses
import json
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import TrainerCallback

from nccl_supervisor.ncclext.keep import values
from nccl_supervisor.ncclext.keep.kept import keep
from nccl_supervisor.ncclext.keep.tree import UnkeepableError

_TRAINER_LOG = logging.getLogger("transformers.trainer")


def attach(trainer: Any, further: Mapping[str, object]) -> str | None:
    """Returns the folder to resume from, if a state was restored."""
    if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled or trainer.model_init:
        raise UnkeepableError("with FSDP, DeepSpeed or model_init it builds its model only inside train()", ["trainer"])
    trainer.add_callback(callback := _KeepCallback(trainer, further))
    return callback.folder


class _LaterOptimizer(values.Optimizer):
    """Holds a restored state back."""

    held: Any = None

    def load(self, state: Any) -> None:
        self.held = state

    def release(self) -> None:
        super().load(self.held)
        self.held = None


class _Rest(values.Value):
    """The scheduler, the scaler, the callbacks, and the Trainer's own state. It holds a restored state back."""

    is_read_early = False
    when_resized = values.WhenResized.ALWAYS
    held: Any = None

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._logged, self._log_json = 0, ""

    def signature(self) -> list[str]:
        arguments = self.target.args
        batches = f"{arguments.gradient_accumulation_steps} batches of {arguments.per_device_train_batch_size}"
        return [f"a Trainer with {batches} in a step"]

    def why_not_resizable(self) -> str:
        """With twice the ranks, it would take a run that is half done for one that has ended."""
        return "" if self.target.args.max_steps > 0 else "the Trainer's steps depend on it. Give the Trainer max_steps"

    def read(self) -> object:
        state, scaler = self.target.state, self.target.accelerator.scaler
        fields = {field.name: getattr(state, field.name) for field in dataclasses.fields(state)}
        return {
            "scheduler": self.target.lr_scheduler.state_dict(),
            "scaler": scaler.state_dict() if scaler else None,
            "callbacks": {name: each.state().get("attributes", {}) for name, each in self._callbacks().items()},
            "state": json.dumps({**fields, "log_history": None}),
            "log": self._log(state.log_history),
        }

    def load(self, state: Any) -> None:
        self.held = state

    def state_json(self) -> str:
        return json.dumps({**json.loads(self.held["state"]), "log_history": json.loads(f"[{self.held['log'][1:]}]")})

    def release(self) -> None:
        self.target.lr_scheduler.load_state_dict(self.held["scheduler"])
        if self.held["scaler"]:
            self.target.accelerator.scaler.load_state_dict(self.held["scaler"])
        for name, callback in self._callbacks().items():
            for attribute, value in self.held["callbacks"].get(name, {}).items():
                setattr(callback, attribute, value)

    def _callbacks(self) -> dict[str, Any]:
        callbacks = self.target.callback_handler.callbacks
        return {type(each).__name__: each for each in callbacks if callable(getattr(each, "state", None))}

    def _log(self, history: list[Any]) -> str:
        """It only grows, so each entry is encoded once."""
        if len(history) < self._logged:
            self._logged, self._log_json = 0, ""
        self._log_json += "".join(f",{json.dumps(entry)}" for entry in history[self._logged :])
        self._logged = len(history)
        return self._log_json


class _KeepCallback(TrainerCallback):  # type: ignore[misc]
    """Commits a step when the next one begins, so that its evaluation and its checkpoint are done too."""

    def __init__(self, trainer: Any, further: Mapping[str, object]) -> None:
        trainer.create_optimizer()
        self._optimizer, self._rest = _LaterOptimizer(trainer.optimizer), _Rest(trainer)
        self._kept = keep(model=trainer.model, optimizer=self._optimizer, trainer=self._rest, **further)
        self._restore_generators: Callable[[], None] | None = None
        self.folder: str | None = None
        if self._kept.restored:
            generators = values.GlobalGenerators()
            state = generators.read()
            self._restore_generators = lambda: generators.load(state)
            self.folder = _folder_without_weights(self._rest.state_json())
            if not hasattr(trainer.model, "_keys_to_ignore_on_save"):  # Trainer reads it when it misses weights.
                trainer.model._keys_to_ignore_on_save = None
            _TRAINER_LOG.addFilter(_is_not_about_missing_weights)

    def on_train_begin(self, _arguments: Any, state: Any, _control: Any, **_: Any) -> None:
        if self.folder:
            shutil.rmtree(self.folder, ignore_errors=True)
            _TRAINER_LOG.removeFilter(_is_not_about_missing_weights)
            self.folder = None
            if state.global_step != self._kept.step:
                raise RuntimeError("pass what keep_trainer() returns to train(), as resume_from_checkpoint")
            with torch.no_grad():
                self._optimizer.release()
                self._rest.release()
        self._kept.step = state.global_step

    def on_step_begin(self, _arguments: Any, state: Any, _control: Any, **_: Any) -> None:
        if self._restore_generators:
            self._restore_generators()
            self._restore_generators = None
        if state.global_step > self._kept.step:
            self._kept.step = state.global_step - 1
            self._kept.commit()


def _folder_without_weights(state_json: str) -> str:
    folder = tempfile.mkdtemp(prefix="nccl-supervisor-")
    with open(os.path.join(folder, "trainer_state.json"), "w") as file:
        file.write(state_json)
    torch.save({}, os.path.join(folder, "pytorch_model.bin"))
    return folder


def _is_not_about_missing_weights(record: logging.LogRecord) -> bool:
    return "missing keys" not in record.getMessage()
