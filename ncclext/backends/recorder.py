"""Reads one of PyTorch's Flight Recorders. Each backend has its own."""

from __future__ import annotations

import io
import json
import pickle
import sys
from collections.abc import Callable
from typing import Any, TypeVar

from nccl_supervisor.ncclext.backends.entries import Entry
from nccl_supervisor.ncclext.shared.frames import Place

Counters = dict[str, dict[str, str]]  # By `pg_id`.

_T = TypeVar("_T")


def native_module() -> Any:
    return sys.modules.get("torch._C._distributed_c10d")


def is_fed_by_hooks(name: str) -> bool:
    """Since torch 2.15 hooks around the calls record for a backend, where earlier it recorded for itself."""
    return name not in getattr(sys.modules["torch.distributed.distributed_c10d"], "_FR_SELF_RECORDING_BACKENDS", {name})


class _PlainUnpickler(pickle.Unpickler):
    """The dump comes from this process, and holds plain data."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"unexpected {module}.{name}")


class FlightRecorder:
    """The functions that dump one recorder. A read that fails gives nothing, and leaves its reason in `failure`."""

    def __init__(self, name: str, as_json: Callable[[bool, bool], bytes], as_pickle: Callable[[bool], bytes]) -> None:
        """`name` begins the name of each entry. `as_json` takes whether to give entries, and only active ones.

        `as_pickle` takes whether to give stacks.
        """
        self.failure = ""
        self.format_version = ""
        self._prefix = f"{name}:"
        self._as_json = as_json
        self._as_pickle = as_pickle

    def counters(self) -> Counters:
        """Cheap, and safe during a CUDA graph capture."""
        return self._guarded(lambda: self._dump(entries=False).get("pg_status", {}), {})

    def entries(self, *, only_active: bool = False) -> list[Entry]:
        """All 2,000 take about 0.1 s, with the GIL held."""

        def read() -> list[Entry]:
            found = self._dump(entries=True, only_active=only_active).get("entries", [])
            return [entry for entry in found if entry["profiling_name"].startswith(self._prefix)]

        return self._guarded(read, [])

    def entries_to_compare(self) -> list[Entry]:
        """In half the time. They are not in the form that torchfrtrace reads from JSON."""
        found: list[Entry] = self._guarded(lambda: self._unpickled(stacks=False), [])
        return [entry for entry in found if entry["profiling_name"].startswith(self._prefix)]

    def stacks(self) -> dict[int, list[Place]]:
        """The Python stacks that issued the entries, by `record_id`."""
        # This dump imports torch._inductor, which takes seconds. DDP and the optimizers have done so already.
        if "torch._inductor" not in sys.modules:
            return {}
        return {
            entry["record_id"]: [(each["filename"], each["line"], each["name"]) for each in entry.get("frames", [])]
            for entry in self._unpickled(stacks=True)
        }

    def _unpickled(self, *, stacks: bool) -> list[Entry]:
        found: list[Entry] = _PlainUnpickler(io.BytesIO(self._as_pickle(stacks))).load().get("entries", [])
        return found

    def _dump(self, *, entries: bool, only_active: bool = False) -> dict[str, Any]:
        dumped: dict[str, Any] = json.loads(self._as_json(entries, only_active))
        self.format_version = dumped.get("version", self.format_version)
        return dumped

    def _guarded(self, read: Callable[[], _T], fallback: _T) -> _T:
        try:
            return read()
        except Exception as error:
            self.failure = f"{type(error).__name__}: {error}"
            return fallback
