"""Which parameters should be the same on other ranks, and their checksums in a snapshot.

Only torch's word counts: that of DDP, or of a placement over the replicas of HSDP. Buffers, frozen weights, shards and
the parameters that DDP is told to ignore may differ by right.
"""

from __future__ import annotations

import gc
import hashlib
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.parallel import DistributedDataParallel

from nccl_supervisor.ncclext.keep import dtensors
from nccl_supervisor.ncclext.keep.buffer import Buffer
from nccl_supervisor.ncclext.keep.layout import Entry, Layout
from nccl_supervisor.ncclext.keep.values import Value
from nccl_supervisor.ncclext.shared.keep_messages import MAX_REPLICA_SETS, ReplicaSum
from nccl_supervisor.ncclext.shared.messages import ParameterSum

LEAST_REPLICAS = 2

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
# Torch's hooks that give every rank the same gradient. That of local SGD does not, and a script's own may not.
_AVERAGING_HOOKS = ("default_hooks", "powerSGD_hook", "quantization_hooks", "mixed_precision_hooks", "overlap_hooks")


class _Run(NamedTuple):
    """Bytes of a buffer that hold numbers of one width."""

    start: int
    end: int
    width: int


class ReplicaSet(NamedTuple):
    """Parameters that one set of ranks has in common, in the model's order."""

    id: int  # It follows from those ranks and the parameters' names.
    entries: Sequence[Entry]
    runs: Sequence[_Run]
    is_in_step: Callable[[], bool]


class _Source(NamedTuple):
    """What keeps some parameters the same."""

    ranks: tuple[int, ...]
    wrapper: weakref.ref[Any] | None

    def is_in_step(self) -> bool:
        return self.wrapper is None or _is_in_step(self.wrapper())


class Replicas:
    """The script's DDP wrappers, and the sets of the current layout. For the script's thread."""

    def __init__(self, values: Iterable[Value]) -> None:
        self._values = list(values)
        self._wrappers: list[weakref.ref[Any]] | None = None
        self._sets: tuple[Layout | None, list[ReplicaSet]] = None, []

    def in_step(self, layout: Layout, tensors: Sequence[torch.Tensor]) -> list[ReplicaSet]:
        if self._sets[0] is not layout:
            self._sets = layout, self._find_sets(layout, tensors)
        return [each for each in self._sets[1] if each.is_in_step()]

    def _find_sets(self, layout: Layout, tensors: Sequence[torch.Tensor]) -> list[ReplicaSet]:
        sources, found = dict(self._sources()), defaultdict[_Source, list[Entry]](list)
        for entry in sorted(layout.entries, key=lambda each: each.leaf):
            source = sources.get(tensors[entry.leaf].data_ptr())
            is_summable = entry.role.is_weight and entry.place.dtype.itemsize in _INTEGERS
            if source and len(source.ranks) >= LEAST_REPLICAS and is_summable:
                found[source].append(entry)
        return [
            ReplicaSet(
                _hash((source.ranks, [each.name for each in entries])), entries, _joined(entries), source.is_in_step
            )
            for source, entries in list(found.items())[:MAX_REPLICA_SETS]
        ]

    def _sources(self) -> Iterator[tuple[int, _Source]]:
        """With the address of each trained parameter."""
        if self._wrappers is None:
            self._wrappers = list(map(weakref.ref, self._find_wrappers()))
        for reference in self._wrappers:
            if (wrapper := reference()) is not None:
                source = _Source(tuple(torch.distributed.get_process_group_ranks(wrapper.process_group)), reference)
                for name, parameter in wrapper.module.named_parameters():
                    if parameter.requires_grad and name not in wrapper.parameters_to_ignore:
                        yield dtensors.local(parameter).data_ptr(), source
        by_mesh: dict[int, _Source] = {}
        for parameter in (each for value in self._values for each in value.parameters()):
            if parameter.requires_grad and (mesh := dtensors.mesh_with_replicas(parameter)) is not None:
                if id(mesh) not in by_mesh:
                    by_mesh[id(mesh)] = _Source(dtensors.first_dimension(mesh), None)
                yield dtensors.local(parameter).data_ptr(), by_mesh[id(mesh)]

    def _find_wrappers(self) -> list[Any]:
        """A script often keeps the model that is inside the wrapper, as the trainers do."""
        models = [value.target for value in self._values if isinstance(value.target, torch.nn.Module)]
        inside = (module for model in models for module in model.modules())
        classes = DistributedDataParallel, *DistributedDataParallel.__subclasses__()
        candidates = {id(each): each for each in (*inside, *gc.get_referrers(*classes))}.values()
        wrappers = (each for each in candidates if issubclass(type(each), DistributedDataParallel))
        return [each for each in wrappers if hasattr(each, "reducer")]


def replica_sums(sets: Iterable[ReplicaSet], buffer: Buffer) -> list[ReplicaSum]:
    """With few calls into torch. After each, our thread takes the GIL from the script's again."""
    sums = []
    for each in sets:
        by_width = Counter[int]()
        for run in each.runs:
            by_width[run.width] += _sum(run, buffer)
        totals = [total % 256**width for width, total in sorted(by_width.items())]
        sums.append(ReplicaSum(replicas=each.id, sum=_hash(totals)))
    return sums


def parameter_sums(sets: Iterable[ReplicaSet], buffer: Buffer) -> list[ParameterSum]:
    entries = ((each.id, entry) for each in sets for entry in each.entries)
    return [ParameterSum(replicas=key, name=entry.name, sum=_sum(_run_of(entry), buffer)) for key, entry in entries]


def _sum(run: _Run, buffer: Buffer) -> int:
    """It wraps around at the run's width. A wider one would take a copy."""
    words = buffer.typed(_INTEGERS[run.width])[run.start // run.width : run.end // run.width]
    return int(words.sum(dtype=words.dtype)) % (1 << 8 * run.width)


def _run_of(entry: Entry) -> _Run:
    return _Run(entry.place.offset, entry.place.offset + entry.place.size, entry.place.dtype.itemsize)


def _joined(entries: Iterable[Entry]) -> list[_Run]:
    runs: list[_Run] = []
    for run in sorted(map(_run_of, entries)):
        if runs and (runs[-1].end, runs[-1].width) == (run.start, run.width):
            run = _Run(runs.pop().start, run.end, run.width)
        runs.append(run)
    return runs


def _is_in_step(wrapper: Any) -> bool:
    """After `join()` the ranks count their steps differently. After `no_sync` they may have stepped alone."""
    if wrapper is None or wrapper._join_config.enable or not wrapper.require_forward_param_sync:
        return False
    modules = (getattr(hook, "__module__", None) or "" for hook, _ in wrapper._comm_hooks)
    return all(module.startswith("torch.") and module.endswith(_AVERAGING_HOOKS) for module in modules)


def _hash(facts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(facts).encode(), digest_size=8).digest(), "little")
