"""The kinds of value that a script may keep: how each gives its state, and how it takes one back in place."""

from __future__ import annotations

import array
import collections
import enum
import functools
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch

from nccl_supervisor.ncclext.keep import dtensors
from nccl_supervisor.ncclext.keep.tree import UnkeepableError

_UNSHARED_REFERENCES = 2  # An attribute, and the argument of `getrefcount`.


class WhenResized(enum.Enum):
    """Whether a value is restored from a state that another number of ranks has kept."""

    ALWAYS = enum.auto()
    IF_ALIKE = enum.auto()  # If those ranks had the same.
    NEVER = enum.auto()


class Value:
    """Anything with `state_dict` and `load_state_dict`, and the base of the other kinds."""

    is_fixed = False  # Its tensors are always the same in name and shape, so a snapshot must have just those.
    is_filled_in_place = False  # The tensors of its state are its own, and may be written to.
    may_borrow_tensors = False  # Some may be another value's for now, as in `{"best": model.state_dict()}`.
    is_read_early = True  # Reading it before the first step changes nothing.
    is_loaded_last = False  # Loading other values may draw from it.
    when_resized = WhenResized.IF_ALIKE

    def __init__(self, target: Any) -> None:
        self.target = target

    @property
    def optimizer(self) -> torch.optim.Optimizer | None:
        return None

    def parameters(self) -> Iterable[torch.Tensor]:
        return ()

    def settle(self) -> None:
        """At every commit: do what `read` would do besides reading, since a rank may skip a snapshot."""

    def signature(self) -> list[str]:
        """What must be the same in the next attempt, in words."""
        return [f"of type {type(self.target).__name__}"]

    def why_not_resizable(self) -> str:
        """If it is not empty, another number of ranks restores nothing."""
        return ""

    def read(self) -> object:
        return self.target.state_dict()

    def load(self, state: Any) -> None:
        self.target.load_state_dict(state)


class Module(Value):
    """A model, wrapped or not."""

    is_fixed = is_filled_in_place = True
    when_resized = WhenResized.ALWAYS

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        sharded = getattr(sys.modules.get("torch.distributed.fsdp"), "FSDPModule", ())
        self._sharded: list[Any] = [module for module in target.modules() if isinstance(module, sharded)]

    def parameters(self) -> Iterable[torch.Tensor]:
        return self.target.parameters()  # type: ignore[no-any-return]

    def settle(self) -> None:
        """After an evaluation FSDP2 leaves weights gathered. A rank that lets go of them gathers them again."""
        for module in self._sharded:
            module.reshard()


class Optimizer(Value):
    """A torch optimizer. A fresh one has no state yet, so it is told by its parameters."""

    is_filled_in_place = True
    when_resized = WhenResized.ALWAYS

    @property
    def optimizer(self) -> torch.optim.Optimizer:
        inner = self.target
        while isinstance(getattr(inner, "optimizer", None), torch.optim.Optimizer):  # Accelerate and Lightning wrap it.
            inner = inner.optimizer
        return inner  # type: ignore[no-any-return]

    def parameters(self) -> Iterable[torch.Tensor]:
        return (parameter for group in self.target.param_groups for parameter in group["params"])

    def signature(self) -> list[str]:
        sizes = [len(group["params"]) for group in self.target.param_groups]
        each = (f"an optimizer with a parameter of {tensor_text(one.shape, one.dtype)}" for one in self.parameters())
        return [f"of type {type(self.optimizer).__name__} with groups of {sizes} parameters", *each]

    def load(self, state: Any) -> None:
        self.target.load_state_dict(state)
        # That casts all state to its parameter's dtype, which would round the float32 moments of bfloat16 weights.
        for index, parameter in enumerate(self.parameters()):
            loaded = self.optimizer.state.get(parameter, {})
            for key, kept in state.get("state", {}).get(index, {}).items():
                if torch.is_tensor(kept) and torch.is_tensor(loaded.get(key)) and loaded[key].dtype != kept.dtype:
                    loaded[key] = kept


class Loader(Value):
    """A data loader that knows its position, such as torchdata's StatefulDataLoader."""

    is_read_early = False  # That would start its iterator, which draws from torch's generator.
    when_resized = WhenResized.NEVER

    def __init__(self, target: Any) -> None:
        super().__init__(target)
        if hasattr(target, "base_dataloader"):
            raise UnkeepableError(
                "a loader that Accelerate has prepared does not return to its position. Give a StatefulDataLoader "
                "with a DistributedSampler, and do not prepare it"
            )
        if getattr(target, "_iterator", None) is not None and sys.getrefcount(target._iterator) > _UNSHARED_REFERENCES:
            raise UnkeepableError(
                "the script holds an iterator over it, which would start over. Make that after keep()"
            )

    def read(self) -> object:
        has_begun = getattr(self.target, "_iterator", True) is not None
        position = self.target.state_dict() if has_begun else getattr(self.target, "next_iter_state", None)
        return {"has_begun": has_begun, "position": position, "epochs": [each.epoch for each in self._samplers()]}

    def load(self, state: Any) -> None:
        for sampler, epoch in zip(self._samplers(), state["epochs"], strict=False):
            sampler.set_epoch(epoch)
        if state["position"] is not None:
            self.target.load_state_dict(state["position"])
        if state["has_begun"]:
            self.target.state_dict()  # Starts the iterator, so that its draws come before the generators are restored.

    def _samplers(self) -> list[Any]:
        return [each for each in samplers(self.target) if hasattr(each, "set_epoch") and hasattr(each, "epoch")]


class Tensor(Value):
    """One tensor."""

    is_fixed = is_filled_in_place = True

    def parameters(self) -> Iterable[torch.Tensor]:
        return [self.target] if self.target.requires_grad else []

    def read(self) -> object:
        return self.target

    def load(self, state: Any) -> None:
        dtensors.local(self.target).copy_(dtensors.local(state))


class Dict(Value):
    """Plain values. The containers and tensors in it stay the same objects, since the script may hold them too."""

    is_filled_in_place = may_borrow_tensors = True

    def signature(self) -> list[str]:
        return ["of type dict"]

    def read(self) -> object:
        return dict(self.target)

    def load(self, state: Any) -> None:
        _merge(set(), self.target, state)


class Generator(Value):
    """A source of random numbers, of torch, NumPy or Python."""

    is_loaded_last = True
    when_resized = WhenResized.NEVER

    def __init__(self, target: Any, read: Callable[[], object], load: Callable[[Any], object]) -> None:
        super().__init__(target)
        self._read, self._load = read, load

    def read(self) -> object:
        return self._read()

    def load(self, state: Any) -> None:
        self._load(state)


class GlobalGenerators(Value):
    """Those of Python, NumPy, torch and the GPUs, which are kept without being named."""

    is_loaded_last = True
    when_resized = WhenResized.NEVER

    def __init__(self) -> None:
        super().__init__(None)

    def read(self) -> object:
        version, words, gauss = random.getstate()
        numpy = sys.modules.get("numpy.random")
        return {
            "python": (version, array.array("I", words).tobytes(), gauss),
            "numpy": numpy.get_state(legacy=False) if numpy else None,
            "torch": torch.get_rng_state(),
            # Until CUDA is set up there are none. They live on the CPU, so this makes no context.
            "cuda": [generator.get_state() for generator in torch.cuda.default_generators],
        }

    def load(self, state: Any) -> None:
        version, words, gauss = state["python"]
        random.setstate((version, tuple(array.array("I", words)), gauss))
        if state["numpy"]:
            import numpy

            numpy.random.set_state(state["numpy"])
        torch.set_rng_state(state["torch"])
        for device, cuda_state in enumerate(state["cuda"][: torch.cuda.device_count()] if state["cuda"] else ()):
            torch.cuda.set_rng_state(cuda_state, device)


def value_of(target: Any) -> Value:
    numpy = sys.modules.get("numpy.random")
    if isinstance(target, Value):
        return target
    if isinstance(target, torch.nn.Module):
        return Module(target)
    if isinstance(target, torch.optim.Optimizer):
        return Optimizer(target)
    if isinstance(target, torch.Tensor):
        return Tensor(target)
    if isinstance(target, torch.Generator):
        return Generator(target, target.get_state, target.set_state)
    if isinstance(target, random.Random):
        return Generator(target, target.getstate, target.setstate)
    if numpy and isinstance(target, numpy.Generator):
        bits = target.bit_generator
        return Generator(target, lambda: bits.state, lambda state: setattr(bits, "state", state))
    if hasattr(target, "state_dict") and hasattr(target, "load_state_dict"):
        return Loader(target) if isinstance(target, torch.utils.data.DataLoader) else Value(target)
    if isinstance(target, dict):
        return Dict(target)
    if isinstance(target, torch.utils.data.DataLoader):
        raise UnkeepableError("a DataLoader does not know its position. Use torchdata's StatefulDataLoader")
    raise UnkeepableError(
        f"a value of type {type(target).__name__} cannot be restored in place. Give something with state_dict and "
        "load_state_dict, a tensor, a generator, or a dict of plain values"
    )


def samplers(loader: object) -> list[Any]:
    batches = getattr(loader, "batch_sampler", None)
    found = getattr(loader, "sampler", None), batches, getattr(batches, "sampler", None)
    return [each for each in found if each is not None]


def tensor_text(shape: Iterable[int], dtype: object) -> str:
    """Such as "float32[4, 8]"."""
    return f"{str(dtype).removeprefix('torch.')}{list(shape)}"


def _merge(filled: set[int], old: Any, new: Any) -> object:
    """A tensor that could be filled in place is the same object in both."""
    if id(old) in filled:  # As after `dict.fromkeys(names, [])`. It cannot hold two values.
        return new
    filled.add(id(old))
    numpy, merge = sys.modules.get("numpy"), functools.partial(_merge, filled)
    if isinstance(old, dict) and isinstance(new, dict):
        merged = {key: merge(old[key], value) if key in old else value for key, value in new.items()}
        old.clear()
        for key, value in merged.items():  # A Counter's `update` would add.
            old[key] = value
    elif type(old) is not type(new):
        return new
    elif type(old) is list:
        old[:] = [*map(merge, old, new), *new[len(old) :]]
    elif type(old) is tuple:
        return (*map(merge, old, new), *new[len(old) :])
    elif type(old) is set:
        old.clear()
        old.update(new)
    elif type(old) is collections.deque and old.maxlen == new.maxlen:
        old.clear()
        old.extend(new)
    elif (
        numpy
        and type(old) is numpy.ndarray
        and (old.shape, old.dtype, old.flags.writeable) == (new.shape, new.dtype, True)
    ):
        old[...] = new
    else:
        return new
    return old
