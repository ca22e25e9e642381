"""Every private torch call that we make, and all that we know of torch's own frames.

Nothing here imports torch: it uses what the script has loaded. Nothing keeps a group alive beyond one call,
because a group that outlives `destroy_process_group` keeps its sockets and threads.
"""

from __future__ import annotations

import ctypes
import io
import json
import os
import pickle
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar

from nccl_supervisor.ncclext.frames import Place
from nccl_supervisor.ncclext.messages import Call, rank_ranges

_T = TypeVar("_T")

_DUMP_FUNCTIONS = {"nccl": "_dump_nccl_trace_json", "gloo": "_dump_fr_trace_json"}
_C10D_FILES = ("/torch/distributed/distributed_c10d.py", "/torch/distributed/rendezvous.py")
_CALL_KINDS = {
    "init_process_group": "INIT",
    "new_group": "NEW_GROUP",
    "split_group": "NEW_GROUP",
    "destroy_process_group": "DESTROY",
    "batch_isend_irecv": "COLLECTIVE",  # As a group's first call it needs every member, not only its peers.
    "send": "SEND",
    "isend": "SEND",
    "recv": "RECV",
    "irecv": "RECV",
}
_CAPTURE_MODE_RELAXED = 2
_FLUSH_POLL_S = 0.05


@dataclass(frozen=True, eq=False)
class GroupInfo:
    """What does not change of one backend of a live group. Compared by identity: one object per creation."""

    backend: str
    name: str
    description: str
    members: list[int]  # By group rank.
    device: Any
    recorder_id: int | None  # The recorder's `pg_id`. Gloo does not tell.


@dataclass(frozen=True)
class GroupState:
    info: GroupInfo
    sequence_number: int  # Gloo counts sends and receives too; NCCL does not.
    timeout_s: float
    watchdog_error: str


class _PlainUnpickler(pickle.Unpickler):
    """For the one dump that torch offers only as a pickle. It comes from this process, and holds plain data."""

    def find_class(self, module: str, name: str) -> Any:
        raise pickle.UnpicklingError(f"unexpected {module}.{name}")


def in_c10d(file: str) -> bool:
    return file.endswith(_C10D_FILES)


def _flag(name: str) -> str:
    """A PyTorch setting. Its old name lacks the prefix, and the new one wins."""
    return os.environ.get(f"TORCH_{name}") or os.environ.get(name) or ""


def _is_on(name: str) -> bool:
    return _flag(name).lower() in ("1", "y", "yes", "t", "true")


def blocking_wait() -> bool:
    return _is_on("NCCL_BLOCKING_WAIT")


def timing() -> bool:
    return _is_on("NCCL_ENABLE_TIMING")


def error_handling() -> str:
    return "blocking wait" if blocking_wait() else f"async {_flag('NCCL_ASYNC_ERROR_HANDLING') or 3}"


def _module() -> Any:
    return sys.modules.get("torch.distributed.distributed_c10d")


def has_default_group() -> bool:
    return getattr(getattr(_module(), "_world", None), "default_pg", None) is not None


class Torch:
    """Access to the script's process groups. A call that fails costs its feature and one warning."""

    def __init__(self, place: tuple[int, int] | None, warn: Callable[[str], None]) -> None:
        self.place = place  # The rank and the world's size. If unknown, those of the first group.
        self.format_version = ""  # Of the recorder's dumps.
        self._warn = warn
        self._infos: weakref.WeakKeyDictionary[Any, list[GroupInfo]] = weakref.WeakKeyDictionary()
        self._capture_relaxed = False
        self.foreign = False  # The script numbers its ranks in a way of its own.

    @property
    def loaded(self) -> bool:
        # The module's last function: until then it is still being imported.
        return hasattr(_module(), "_get_process_group_store")

    def groups(self) -> list[GroupState]:
        return self._guarded("list process groups", self._groups, [])

    def counters(self, backend: str) -> dict[str, dict[str, str]]:
        """The recorder's counters by `pg_id`. Cheap, and safe during a CUDA graph capture."""
        status: dict[str, dict[str, str]] = self._dump(backend, entries=False).get("pg_status", {})
        return status

    def entries(self, backend: str, *, only_active: bool = False) -> list[dict[str, Any]]:
        """The recorder's entries. All 2,000 take about 0.1 s, with the GIL held."""
        if backend == "nccl" and not self._guarded("read collectives safely", self._relax_capture, False):
            return []
        entries: list[dict[str, Any]] = self._dump(backend, entries=True, only_active=only_active).get("entries", [])
        return entries

    def issuing_stacks(self) -> dict[int, list[Place]]:
        """The Python stacks of NCCL's entries, by `record_id`."""

        def read() -> dict[int, list[Place]]:
            dumped = sys.modules["torch._C._distributed_c10d"]._dump_nccl_trace(True, True, False)
            return {
                entry["record_id"]: [(each["filename"], each["line"], each["name"]) for each in entry.get("frames", [])]
                for entry in _PlainUnpickler(io.BytesIO(dumped)).load().get("entries", [])
            }

        # This dump imports torch._inductor, which takes seconds. DDP and the optimizers have done so already.
        usable = "torch._inductor" in sys.modules and self._capture_relaxed
        return self._guarded("find where collectives were issued", read, {}) if usable else {}

    def flush_gloo(self) -> None:
        """Wait for this rank's async collectives. A destroy does that on NCCL, but not on Gloo."""
        while not all(entry["retired"] for entry in self.entries("gloo")):
            time.sleep(_FLUSH_POLL_S)

    def abort(self) -> bool:
        return self._guarded("abort communicators", lambda: _module()._abort_process_group() is None, False)

    def wait_for_gpus(self) -> bool:
        """Until no kernel of this process runs. False if CUDA cannot tell, as after an error or during a capture."""
        try:
            torch = sys.modules["torch"]
            for device in filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())):
                torch.cuda.synchronize(device)
        except Exception:
            return False
        return True

    def call(self, frames: Sequence[FrameType]) -> Call | None:
        """The call into torch.distributed that these frames, innermost first, stand in."""
        inside = [frame for frame in frames if in_c10d(frame.f_code.co_filename)]
        if not inside or self.foreign:
            return None
        return self._guarded("read calls from the stack", lambda: self._call(inside), None)

    def _guarded(self, feature: str, function: Callable[[], _T], fallback: _T) -> _T:
        try:
            return function()
        except Exception as error:
            self._warn(f"cannot {feature} with this version of torch: {type(error).__name__}: {error}")
            return fallback

    def _dump(self, backend: str, *, entries: bool, only_active: bool = False) -> dict[str, Any]:
        def dump() -> Any:
            return json.loads(getattr(c10d, _DUMP_FUNCTIONS[backend])(entries, only_active))

        c10d = sys.modules.get("torch._C._distributed_c10d")
        if backend == "nccl" and not hasattr(c10d, "ProcessGroupNCCL"):
            return {}
        dumped: dict[str, Any] = self._guarded(f"read the {backend} Flight Recorder", dump, {})
        self.format_version = dumped.get("version", self.format_version)
        return dumped

    def _relax_capture(self) -> bool:
        """Reading entries queries CUDA events, which in the default mode breaks another thread's graph capture."""
        if not self._capture_relaxed:
            try:
                driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
            except OSError:
                return True  # No CUDA in this process, so nothing to break.
            mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
            self._capture_relaxed = driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(mode)) == 0
        return self._capture_relaxed

    def _groups(self) -> list[GroupState]:
        if not self.loaded:
            return []
        states = []
        for group in list(_module()._world.pg_map):
            if group not in self._infos and (infos := self._describe(group)) is not None:
                self._infos[group] = infos
            for info in self._infos.get(group, ()):
                backend = _backend(group, info.device)
                error = backend.get_error().name if info.backend == "nccl" else "SUCCESS"
                timeout_s = backend.options._timeout.total_seconds()
                number = backend._get_sequence_number_for_group()
                states.append(GroupState(info, number, timeout_s, "" if error == "SUCCESS" else error))
        return states

    def _describe(self, group: Any) -> list[GroupInfo] | None:
        """None while the main thread is still registering the group."""
        world = _module()._world
        ranks = world.pg_group_ranks.get(group)
        if ranks is None or world.default_pg is None:
            return None
        place = (world.default_pg.rank(), world.default_pg.size())
        self.place = self.place or place
        self.foreign = place != self.place
        if self.foreign:
            self._warn("the default group's rank or size differs from RANK and WORLD_SIZE, so hangs are not seen")
            return []
        infos = {}
        for device in group._device_types:
            backend = _backend(group, device)
            kind = type(backend).__name__.removeprefix("ProcessGroup").lower()
            if kind in _DUMP_FUNCTIONS:
                members = sorted(ranks, key=ranks.get)
                uid = getattr(backend, "uid", None)
                infos[kind] = GroupInfo(kind, group.group_name, group.group_desc, members, device, uid)
        return list(infos.values())

    def _call(self, inside: list[FrameType]) -> Call | None:
        if inside[0].f_code.co_name in ("_object_to_tensor", "_tensor_to_object"):
            return None  # Pickling is the rank's own work.
        names = [frame.f_code.co_name for frame in reversed(inside)]
        call: Call = {"kind": next((_CALL_KINDS[n] for n in names if n in _CALL_KINDS), "COLLECTIVE"), "name": names[0]}
        variables: dict[str, Any] = {}
        for frame in reversed(inside):
            variables.update({key: value for key, value in frame.f_locals.items() if value is not None})
        if isinstance(variables.get("timeout"), timedelta):
            call["timeout_s"] = variables["timeout"].total_seconds()
        if call["kind"] == "INIT":
            world_size = self.place[1] if self.place else 0
            ours = variables.get("world_size", -1) in (-1, world_size)
            members = rank_ranges(list(range(world_size)))
            return {**call, "group": "0", "members": members} if ours else None
        if call["kind"] == "NEW_GROUP":
            ranks = list(variables.get("global_ranks_in_group") or [])
            return {**call, "group": str(variables.get("group_name", "")), "members": rank_ranges(ranks)}
        infos = self._infos_of(variables.get("group", _module()._world.default_pg))
        if infos:
            call["group"], call["members"] = infos[0].name, rank_ranges(infos[0].members)
            if call["kind"] in ("SEND", "RECV"):
                side = "dst" if call["kind"] == "SEND" else "src"
                local = variables.get(f"group_{side}")
                peer = variables.get(side) if local is None else infos[0].members[local]
                call["peer"] = None if peer is None else int(peer)
        return call

    def _infos_of(self, group: Any) -> list[GroupInfo]:
        # What a script passes for a group that it is not a member of is an int, which has no weak reference.
        return self._infos[group] if group in self._infos else []  # noqa: SIM401


def _backend(group: Any, device: Any) -> Any:
    backend = group._get_backend(device)
    return getattr(backend, "wrapped_pg", backend)  # TORCH_DISTRIBUTED_DEBUG=DETAIL adds a wrapper.
