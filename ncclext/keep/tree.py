"""Takes a state apart into its tensors, its plain values and its skeleton, and puts it together again.

The skeleton seldom changes, so the work that depends on it is done once. Plain values are copied as they are taken,
and all of them come back through `torch.load(weights_only=True)`.
"""

from __future__ import annotations

import collections
import io
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from nccl_supervisor.ncclext.keep import dtensors

# A leaf's letter, or a kind, what else is needed to build it, and its children.
Skeleton = str | tuple[str, Any, tuple["Skeleton", ...]]
TENSOR, _PLAIN = "t", "p"
Path = tuple[object, ...]  # The keys that lead to a leaf.

_STRIDED = torch.strided
_TENSOR_TYPES = frozenset((torch.Tensor, torch.nn.Parameter))
_PLAIN_TYPES = frozenset((type(None), bool, int, float, complex, str, torch.dtype, torch.device, torch.Size))
_SEQUENCES: dict[str, type] = {each.__name__: each for each in (list, tuple, set, frozenset)}
_FACTORIES: dict[Any, type | None] = {each.__name__: each for each in (int, float, list, dict, set)} | {None: None}
_MAPPINGS: dict[type, str] = {dict: "dict", collections.OrderedDict: "ordered", collections.Counter: "counter"}

_known_to_load: set[type] = set()


class UnkeepableError(TypeError):
    """Something in a state cannot be kept. On its way up it learns where that is."""

    def __init__(self, why: str, path: Iterable[object] = ()) -> None:
        super().__init__(why)
        self.why = why
        self.path = list(path)

    def __str__(self) -> str:
        return f"{name_of(self.path)} cannot be kept: {self.why}"


def name_of(path: Iterable[object]) -> str:
    """Such as "model.0.weight". Messages show it, and what snapshots teach about a tensor is stored under it."""
    return ".".join(map(str, path))


def to_bytes(value: object) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    return file.getvalue()


def from_bytes(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), weights_only=True)


class Parts:
    """One state, taken apart. The tensors are the script's own, and the rest is a copy."""

    def __init__(self, state: object) -> None:
        self.tensors: list[torch.Tensor] = []
        self.dtensors: list[torch.Tensor] = []  # Their shards are among `tensors`.
        self.plains: list[object] = []
        self.skeleton = self._take(state)

    def _take(self, value: Any) -> Skeleton:
        kind = type(value)
        if kind in _TENSOR_TYPES and value.layout is _STRIDED and not value.is_quantized:
            self.tensors.append(value)
            return TENSOR
        if kind in _PLAIN_TYPES:
            self.plains.append(value)
            return _PLAIN
        if kind in _MAPPINGS:
            # A module's state carries its submodules' versions, made afresh for each call.
            detail = None if kind is dict else getattr(value, "_metadata", None)
            return self._take_items(_MAPPINGS[kind], detail, value)
        if kind in (list, tuple, set) and _PLAIN_TYPES.issuperset(map(type, value)):
            self.plains.append(kind(value))  # As one leaf, so that a growing list leaves the skeleton alone.
            return _PLAIN
        if _SEQUENCES.get(kind.__name__) is kind:
            return kind.__name__, None, self._take_each(range(len(value)), value)
        return self._take_rare(value, kind)

    def _take_rare(self, value: Any, kind: type) -> Skeleton:
        numpy = sys.modules.get("numpy")
        if dtensors.is_dtensor(value):
            self.dtensors.append(value)
            return "dtensor", dtensors.describe(value), (self._take(dtensors.local(value)),)
        if kind is bytes:  # The safe unpickler refuses empty ones.
            return "bytes", None, (self._take(value.decode("latin-1")),)
        if kind is collections.deque:
            return "deque", value.maxlen, (self._take(list(value)),)
        if kind is collections.defaultdict and value.default_factory in _FACTORIES.values():
            return self._take_items("default", getattr(value.default_factory, "__name__", None), value)
        if numpy and (kind is numpy.ndarray or isinstance(value, numpy.generic)) and value.dtype.kind in "biufcmMSU":
            data = torch.from_numpy(numpy.frombuffer(bytearray(value.tobytes()), "uint8"))
            return "numpy", (value.dtype.str, value.shape, kind is numpy.ndarray), (self._take(data),)
        self.plains.append(_save_whole(value))
        return "saved", None, (_PLAIN,)

    def _take_items(self, kind: str, detail: object, mapping: dict[Any, Any]) -> Skeleton:
        keys, values = tuple(mapping), mapping.values()
        for value in values:
            if type(value) not in _TENSOR_TYPES or value.layout is not _STRIDED or value.is_quantized:
                return kind, (keys, detail), self._take_each(keys, values)
        self.tensors += values  # Most of a state is in such mappings, and training waits for this.
        return kind, (keys, detail), (TENSOR,) * len(keys)

    def _take_each(self, keys: Any, values: Any) -> tuple[Skeleton, ...]:
        children: list[Skeleton] = []
        try:
            for value in values:
                children.append(self._take(value))
        except UnkeepableError as error:
            error.path.insert(0, keys[len(children)])
            raise
        return tuple(children)


def _save_whole(value: object) -> bytes:
    kind = type(value)
    try:
        data = to_bytes(value)
        if kind not in _known_to_load:
            from_bytes(data)
            _known_to_load.add(kind)
    except Exception:
        if hasattr(value, "load_state_dict"):
            raise UnkeepableError(f"pass this {kind.__name__} to keep() under a name of its own") from None
        raise UnkeepableError(
            f"torch.load(weights_only=True) does not take the type {kind.__name__}. "
            "Store plain values in its place, or allow the class with torch.serialization.add_safe_globals"
        ) from None
    return data


def with_shared_nodes(skeleton: Skeleton, known: dict[str, Skeleton] | None = None) -> Skeleton:
    """Each parameter of an optimizer has the same node. As one object it is unpickled once."""
    if isinstance(skeleton, str):
        return skeleton
    known = {} if known is None else known
    kind, detail, children = skeleton
    if all(isinstance(child, str) for child in children):
        return known.setdefault(repr(skeleton), skeleton)
    return kind, detail, tuple(with_shared_nodes(child, known) for child in children)


def tensor_paths(skeleton: Skeleton, path: Path = ()) -> Iterator[tuple[Path, str]]:
    """For each tensor: the keys that lead to it, and how it is sharded. Raises if a key cannot be kept."""
    if skeleton == TENSOR:
        yield path, ""
    elif not isinstance(skeleton, str):
        kind, detail, children = skeleton
        if kind in ("dtensor", "numpy") and children == (TENSOR,):
            yield path, detail if kind == "dtensor" else ""
            return
        for key, child in _keyed(kind, detail, children):
            if not _is_plain_key(key):
                raise UnkeepableError(f"one of its keys is of type {type(key).__name__}. Use strings or numbers", path)
            yield from tensor_paths(child, (*path, key))


def plain_paths(skeleton: Skeleton, path: Path = ()) -> Iterator[Path]:
    if skeleton == _PLAIN:
        yield path
    elif not isinstance(skeleton, str):
        for key, child in _keyed(*skeleton):
            yield from plain_paths(child, (*path, key))


def _keyed(kind: str, detail: Any, children: tuple[Skeleton, ...]) -> Iterable[tuple[object, Skeleton]]:
    return zip(detail[0], children, strict=True) if kind in (*_MAPPINGS.values(), "default") else enumerate(children)


def _is_plain_key(key: object) -> bool:
    return type(key) in _PLAIN_TYPES or (type(key) is tuple and all(map(_is_plain_key, key)))


def check_saved(skeleton: Skeleton, plains: Iterator[Any]) -> None:
    """Raises now what `assemble` would raise only after other values have been loaded."""
    if skeleton == _PLAIN:
        next(plains)
    elif isinstance(skeleton, tuple) and skeleton[0] == "saved":
        from_bytes(next(plains))
    elif isinstance(skeleton, tuple):
        for child in skeleton[2]:
            check_saved(child, plains)


def assemble(
    skeleton: Skeleton,
    tensors: Iterator[torch.Tensor],
    plains: Iterator[object],
    make_dtensor: Callable[[torch.Tensor, str], object],
) -> Any:
    if isinstance(skeleton, str):
        return next(tensors if skeleton == TENSOR else plains)
    kind, detail, children = skeleton
    built = [assemble(child, tensors, plains, make_dtensor) for child in children]
    if kind in _SEQUENCES:
        return _SEQUENCES[kind](built)
    if kind == "dtensor":
        return make_dtensor(built[0], detail)
    if kind == "deque":
        return collections.deque(built[0], detail)
    if kind == "bytes":
        return built[0].encode("latin-1")
    if kind == "saved":
        return from_bytes(built[0])
    if kind == "numpy":
        import numpy

        dtype, shape, is_array = detail
        array = numpy.frombuffer(bytearray(built[0].numpy()), dtype).reshape(shape)
        return array if is_array else array[()]
    return _mapping(kind, detail[1], dict(zip(detail[0], built, strict=True)))


def _mapping(kind: str, detail: Any, items: dict[Any, Any]) -> dict[Any, Any]:
    if kind == "default":
        return collections.defaultdict(_FACTORIES[detail], items)
    mapping: Any = next(made(items) for made, name in _MAPPINGS.items() if name == kind)
    if detail is not None:
        mapping._metadata = detail
    return mapping  # type: ignore[no-any-return]
