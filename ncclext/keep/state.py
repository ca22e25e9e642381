"""The script's named values as a whole: reading them, and deciding how each of their tensors is copied."""

from __future__ import annotations

import contextlib
import gc
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from nccl_supervisor.ncclext.backends import c10d
from nccl_supervisor.ncclext.keep import dtensors, replicas, tree
from nccl_supervisor.ncclext.keep.buffer import Buffer
from nccl_supervisor.ncclext.keep.gpu_copy import StepGuard, mark
from nccl_supervisor.ncclext.keep.layout import Form, Layout, Role, dense_stride
from nccl_supervisor.ncclext.keep.snapshot import Lessons, Snapshot
from nccl_supervisor.ncclext.keep.values import GlobalGenerators, Value, value_of

GENERATORS = "(random state)"
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_LEAST_FROZEN_BYTES = 1 << 16  # A smaller one is sooner copied than checked.


@contextlib.contextmanager
def plain_mode() -> Iterator[None]:
    """Whatever mode the script is in, our tensors are ordinary ones, outside any graph."""
    with torch.inference_mode(False), torch.no_grad():
        yield


@contextlib.contextmanager
def without_collector() -> Iterator[None]:
    """Our thousands of short-lived tuples would set it off, and a full run takes a tenth of a second."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class State:
    """The values, their current layout, and what snapshots have taught about them. For the script's thread."""

    def __init__(self, targets: Mapping[str, object]) -> None:
        """Raises UnkeepableError."""
        self.values: dict[str, Value] = {}
        for name, target in targets.items():
            with _naming(name):
                if target is not None:
                    self.values[name] = value_of(target)
        self.values[GENERATORS] = GlobalGenerators()
        self.lessons = Lessons()
        self._command = list(sys.argv)
        self.rank, self.world_size = _place_in_world()
        self._guard = StepGuard()
        has_peers = self.world_size >= replicas.LEAST_REPLICAS
        self._replicas = replicas.Replicas(self.values.values()) if has_peers else None
        self._layout: Layout | None = None
        self._layout_knew: object = None
        self._side_stream: Any = None

    def facts(self) -> dict[str, Any]:
        """A snapshot is restored only where these are the same."""
        signatures = {name: value.signature() for name, value in self.values.items() if name != GENERATORS}
        place = f"rank {self.rank} of {self.world_size}"
        return {"place": place, "command": self._command, "signatures": signatures}

    def read_checked(self) -> tree.Parts:
        """Of the values that can be read before the first step. Raises UnkeepableError."""
        states = {}
        for name, value in self.values.items():
            with _naming(name):
                if value.is_read_early:
                    states[name] = _read_alone(value)
        parts = tree.Parts(states)
        for (path, _), tensor in zip(tree.tensor_paths(parts.skeleton), parts.tensors, strict=True):
            if tensor.is_meta:
                raise tree.UnkeepableError("it is on the meta device. Call keep() once it has memory", path)
        return parts

    def settle(self) -> None:
        for value in self.values.values():
            value.settle()

    def guard_optimizers(self) -> None:
        for value in self.values.values():
            if value.optimizer and any(parameter.is_cuda for parameter in value.parameters()):
                self._guard.watch(value.optimizer)

    def begin_snapshot(self, buffer: Buffer | None, warn: Callable[[str], None] = lambda _: None) -> Snapshot:
        """Copies nothing if there is no buffer, or the tensors do not fit."""
        began, gpus = time.perf_counter(), self._layout.gpus if self._layout else []
        began_on_gpu = mark(torch.cuda.current_stream(gpus[0])) if gpus else None
        with plain_mode(), without_collector():
            parts = tree.Parts({name: value.read() for name, value in self.values.items()})
            layout = self._layout_for(parts)
            snapshot = Snapshot(layout, parts, self.lessons)
            try:
                snapshot.replica_sets = self._replicas.in_step(layout, parts.tensors) if self._replicas else ()
            except Exception as error:
                self._replicas = None
                warn(f"cannot compare replicas: {error!r}. Steps are kept all the same.")
            if buffer and layout.size <= buffer.size:
                snapshot.begin(buffer, self._guard, self._side_stream)
        if began_on_gpu:  # While the GPU has work queued, the CPU's time costs nothing.
            snapshot.cost.spans.append([(began_on_gpu, mark(torch.cuda.current_stream(gpus[0])))])
        else:
            snapshot.cost.seconds += time.perf_counter() - began
        return snapshot

    def _layout_for(self, parts: tree.Parts) -> Layout:
        form = Form.of(parts)
        guarded = [
            name for name, value in self.values.items() if value.optimizer and self._guard.covers(value.optimizer)
        ]
        knows = guarded, len(self.lessons.restless), len(self.lessons.masks or ())
        if self._layout is None or self._layout.form != form or self._layout_knew != knows:
            self.guard_optimizers()
            roles = _Roles(self.values, guarded, self.lessons, parts)
            self._layout, self._layout_knew = Layout(form, parts, roles.of, self.facts()), knows
            if roles.device.type == "cuda" and getattr(self._side_stream, "device", None) != roles.device:
                self._side_stream = torch.cuda.Stream(roles.device)  # type: ignore[no-untyped-call]
        return self._layout


class _Roles:
    """Which tensors are weights, and which belong to an optimizer. A role that goes stale costs one void snapshot."""

    def __init__(self, values: Mapping[str, Value], guarded: list[str], lessons: Lessons, parts: tree.Parts) -> None:
        # The tensors on any other device are copied at the commit.
        self.device = next((tensor.device for tensor in parts.tensors if tensor.is_cuda), torch.device("cpu"))
        self._optimizers = {name for name, value in values.items() if value.optimizer}
        self._guarded = guarded
        self._lessons = lessons
        self._trained: dict[int, bool] = {}  # By a weight's address.
        self._can_wait: dict[int, bool] = {}
        for name, value in values.items():
            for parameter in value.parameters():
                address = dtensors.local(parameter).data_ptr()
                self._trained[address] = parameter.requires_grad
                if name in self._optimizers:
                    self._can_wait[address] = self._can_wait.get(address, True) and name in guarded

    def of(self, path: tuple[object, ...], tensor: torch.Tensor) -> Role:
        name, address = tree.name_of(path), tensor.data_ptr()
        if not tensor.numel():
            return Role()
        is_weight, is_optimizer_state = address in self._trained, path[0] in self._optimizers
        is_watchable = (
            tensor.device == self.device
            and tensor.stride() == dense_stride(tensor)
            and not tensor.is_inference()
            and name not in self._lessons.restless
        )
        is_whole_words = address % 8 == tensor.nbytes % 8 == 0 and tensor.nbytes >= _LEAST_FROZEN_BYTES
        if is_weight and not self._trained[address] and is_watchable and is_whole_words and tensor.dtype.itemsize <= 8:
            return Role(is_weight=True, is_frozen=True)
        is_float = tensor.dtype in _FLOATS
        is_guarded = is_float and self._can_wait.get(address, False) if is_weight else path[0] in self._guarded
        return Role(
            is_weight=is_weight,
            is_optimizer_state=is_optimizer_state,
            must_be_finite=is_float and (is_weight or is_optimizer_state) and name not in (self._lessons.masks or ()),
            can_wait=tensor.is_cuda and is_watchable and is_guarded,
        )


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except tree.UnkeepableError as error:
        error.path.insert(0, name)
        raise


def _read_alone(value: Value) -> object:
    before = c10d.count_collectives()
    try:
        state = value.read()
    except Exception as error:
        raise tree.UnkeepableError(f"its state_dict() raises {error!r}") from error
    # A rank may skip a snapshot, and the others would then hang. The count also moves with any other thread's calls.
    if c10d.count_collectives() != before and _runs_a_collective(value):
        raise tree.UnkeepableError(
            "its state_dict() runs a collective. Each rank must give its own part, as FSDP2 does"
        )
    return state


class _CollectiveSpotter(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Sees the operators of one thread only."""

    has_seen_one = False

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(each is not torch.Tensor for each in types):
            return NotImplemented  # A DTensor goes first, and we then see what it does with its parts.
        self.has_seen_one |= "c10d" in operator.namespace
        return operator(*args, **(kwargs or {}))


def _runs_a_collective(value: Value) -> bool:
    """If it does, the count has moved on every member, so they all read it again."""
    with _CollectiveSpotter() as spotter:  # type: ignore[no-untyped-call]
        value.read()
    return bool(spotter.has_seen_one)


def _place_in_world() -> tuple[int, int]:
    if c10d.has_default_group():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    return (int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else (0, 1)
