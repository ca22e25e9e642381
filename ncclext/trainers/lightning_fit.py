"""Kept state for Lightning's `fit`.

Lightning can resume from the end of a batch, so its loop is read there. The commit waits for the next batch's start,
when every hook that changes the model after a step has run.
"""

from __future__ import annotations

import importlib
import sys
import warnings
from collections.abc import Mapping
from typing import Any

import torch

from nccl_supervisor.ncclext.keep import values
from nccl_supervisor.ncclext.keep.kept import Kept, keep
from nccl_supervisor.ncclext.keep.tree import UnkeepableError

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_HYPER_PARAMETERS = "hyper_parameters"


def callback(further: Mapping[str, object]) -> Any:
    """Lightning comes under two names, each with classes of its own."""
    packages = [name for name in _PACKAGES if name in sys.modules] or _PACKAGES[:1]
    bases = (importlib.import_module(name).Callback for name in packages)
    return type("KeepCallback", (_Hooks, *bases), {})(further)


class _Position(values.Value):
    """The loop's counters, the data's position and the generators, as they were at the end of the last batch."""

    when_resized = values.WhenResized.ALWAYS  # As from a checkpoint, which has those of one rank.

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._generators = values.GlobalGenerators()
        self._at_epoch_start: Any = None
        self._noted: Any = None

    def signature(self) -> list[str]:
        return [f"a Trainer with {self.target.accumulate_grad_batches} batches in a step"]

    def note_epoch_start(self) -> None:
        # The first epoch's iterator is made before any hook runs.
        own = [each.get_state() for each in self._loaders_generators()] if self._at_epoch_start else None
        self._at_epoch_start = {"global": self._generators.read(), "loaders": own}

    def note_batch_end(self) -> None:
        loop = self.target.fit_loop.state_dict()
        self._noted = {"loop": loop, "generators": self._generators.read(), "at_epoch_start": self._at_epoch_start}

    def read(self) -> object:
        return self._noted

    def load(self, state: Any) -> None:
        self._noted, self._at_epoch_start = state, state["at_epoch_start"]

    def return_there(self) -> None:
        """What `fit` does with a checkpoint before `on_train_start`."""
        loop = self.target.fit_loop
        loop.load_state_dict(self._noted["loop"])
        loop.setup_data()
        loop.reset()
        epoch, loaders = loop.epoch_progress.current.processed, loop._combined_loader.flattened
        for sampler in (each for loader in loaders for each in values.samplers(loader) if hasattr(each, "set_epoch")):
            sampler.set_epoch(epoch)
        if all(map(_knows_its_position, loaders)):
            loop._load_combined_loader_states()
            iter(loop._data_fetcher)
        else:
            self._read_up_to_position(loop)
        self._generators.load(self._noted["generators"])

    def _read_up_to_position(self, loop: Any) -> None:
        """A plain loader shuffles the same way again if the generators are as they were."""
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        fetcher, batches = loop._data_fetcher, loop.epoch_loop.batch_progress.current.ready
        if self._at_epoch_start:
            self._generators.load(self._at_epoch_start["global"])
            if (states := self._at_epoch_start["loaders"]) is not None:
                for generator, state in zip(self._loaders_generators(), states, strict=False):
                    generator.set_state(state)
                iter(fetcher)
        for _ in range(batches):
            next(fetcher, None)
        fetcher.fetched -= batches  # The loop adds them itself.

    def _loaders_generators(self) -> list[Any]:
        loaders = self.target.fit_loop._combined_loader.flattened
        owners = (each for loader in loaders for each in (loader, *values.samplers(loader), *_wrapped(loader)))
        return [each.generator for each in owners if hasattr(getattr(each, "generator", None), "set_state")]


class _Extras(values.Value):
    """What the callbacks, the data module and the precision plug-in have, and what the hooks add to a checkpoint."""

    when_resized = values.WhenResized.ALWAYS

    def __init__(self, trainer: Any) -> None:
        super().__init__(trainer)
        self._holders = {each.state_key: each for each in trainer.callbacks}
        self._holders |= {"precision": trainer.precision_plugin, "data": trainer.datamodule}
        self._hooked = [each for each in trainer.callbacks if _has_own_save_hook(each)]

    def read(self) -> object:
        trainer, module = self.target, self.target.lightning_module
        states = {key: each.state_dict() for key, each in self._holders.items() if each is not None}
        checkpoint: dict[str, object] = {}
        if self._hooked or _has_own_save_hook(module):
            # The tensors are those of the other values, so they take no more room.
            checkpoint = {
                "epoch": trainer.current_epoch,
                "global_step": trainer.global_step,
                "state_dict": module.state_dict(),
                "optimizer_states": [each.state_dict() for each in trainer.optimizers],
                "lr_schedulers": [each.scheduler.state_dict() for each in trainer.lr_scheduler_configs],
                "callbacks": dict(states),
                _HYPER_PARAMETERS: dict(module.hparams),
            }
            for each in self._hooked:
                each.on_save_checkpoint(trainer, module, checkpoint)
            module.on_save_checkpoint(checkpoint)
            checkpoint.pop(_HYPER_PARAMETERS, None)  # They may be of any type, and the next attempt has them too.
        return {"states": states, "checkpoint": checkpoint}

    def load(self, state: Any) -> None:
        if checkpoint := state["checkpoint"]:
            checkpoint[_HYPER_PARAMETERS] = dict(self.target.lightning_module.hparams)
            self.target.lightning_module.on_load_checkpoint(checkpoint)
            for each in self._hooked:
                each.on_load_checkpoint(self.target, self.target.lightning_module, checkpoint)
        for key, kept in state["states"].items():
            if kept and self._holders.get(key) is not None:
                self._holders[key].load_state_dict(kept)


class _Hooks:
    """The callback's methods."""

    def __init__(self, further: Mapping[str, object]) -> None:
        self._further = further
        self._kept: Kept
        self._position: _Position
        self._committed_at = 0  # By Lightning's count, which has each optimizer's step.
        self._is_resuming = self._is_resumable = False
        self._loss: Any = None

    def __reduce__(self) -> tuple[object, ...]:
        return callback, (self._further,)  # For ranks that Lightning spawns.

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if "DeepSpeed" in type(trainer.strategy).__name__:
            raise UnkeepableError("DeepSpeed holds its state in a way of its own", ["trainer"])
        self._position = _Position(trainer)
        parts = {f"optimizer_{index}": each for index, each in enumerate(trainer.optimizers)}
        parts |= {f"scheduler_{index}": each.scheduler for index, each in enumerate(trainer.lr_scheduler_configs)}
        self._kept = keep(model=module, **parts, trainer=self._position, extras=_Extras(trainer), **self._further)
        self._is_resuming = self._kept.restored
        if self._kept.restored:
            self._position.return_there()
        else:
            self._kept.step = trainer.global_step // max(len(trainer.optimizers), 1)
        self._committed_at = trainer.global_step

    def on_train_epoch_start(self, _trainer: Any, _module: Any) -> None:
        self._position.note_epoch_start()

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        if self._is_resuming:
            self._is_resuming = False
            trainer.fit_loop.on_iteration_done()  # Or it would leave out this epoch's step of a plateau scheduler.
        if trainer.global_step > self._committed_at:
            self._committed_at = trainer.global_step
            self._kept.commit(resumable=self._is_resumable, loss=self._loss)

    def on_train_batch_end(self, trainer: Any, _module: Any, outputs: Any, *_: Any) -> None:
        loop, loss = trainer.fit_loop, outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        self._loss = loss.detach() if isinstance(loss, torch.Tensor) else None
        # From there Lightning would resume after the validation or the epoch's end, with no trace of either.
        is_boundary = trainer.is_last_batch or loop.epoch_loop._should_check_val_fx(loop._data_fetcher)
        self._is_resumable = trainer.global_step > self._committed_at and not is_boundary
        if self._is_resumable:
            self._position.note_batch_end()


def _wrapped(loader: object) -> list[Any]:
    """The loader's own sampler, if Lightning has put one around it that shares the samples out."""
    sources = (getattr(sampler, "dataset", None) for sampler in values.samplers(loader))
    return [source._sampler for source in sources if source is not None and hasattr(source, "_sampler")]


def _knows_its_position(loader: object) -> bool:
    return hasattr(loader, "load_state_dict") and not _wrapped(loader)


def _has_own_save_hook(owner: object) -> bool:
    defining = [kind for kind in type(owner).__mro__ if "on_save_checkpoint" in vars(kind)]
    return defining[0].__name__ not in ("Callback", "CheckpointHooks")
