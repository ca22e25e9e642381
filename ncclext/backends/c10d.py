"""The script's process groups, and all that we know of torch's own frames.

`backends` makes every private call into torch.distributed, and tests/contract lists each one. Nothing here imports
torch: it uses what the script has loaded. Nothing keeps a group alive beyond one call, because a group that outlives
`destroy_process_group` keeps its sockets and threads.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import FrameType
from typing import Any, TypeVar

from nccl_supervisor.ncclext.backends import nccl, unknown
from nccl_supervisor.ncclext.backends.arguments import Arguments
from nccl_supervisor.ncclext.backends.base import Backend, GroupInfo, GroupState
from nccl_supervisor.ncclext.backends.gloo import Gloo
from nccl_supervisor.ncclext.backends.new_nccl import NewNccl
from nccl_supervisor.ncclext.backends.old_nccl import OldNccl
from nccl_supervisor.ncclext.shared.frames import in_c10d
from nccl_supervisor.ncclext.shared.messages import Call, rank_ranges

_T = TypeVar("_T")

_NCCL_NAMES = ("nccl", "nccl2")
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


def _module() -> Any:
    return sys.modules.get("torch.distributed.distributed_c10d")


def has_default_group() -> bool:
    return getattr(getattr(_module(), "_world", None), "default_pg", None) is not None


def place_in_default_group() -> tuple[int, int] | None:
    group = getattr(getattr(_module(), "_world", None), "default_pg", None)
    return None if group is None else (group.rank(), group.size())


def count_collectives() -> int:
    """A number that grows with every collective of this rank."""
    natives = (native for native in _all_natives() if _name(native) in ("gloo", *_NCCL_NAMES))
    return sum(native._get_sequence_number_for_group() for native in natives)


def nccl_sequence_numbers() -> dict[str, int]:
    """By the group's name."""
    groups = list(_module()._world.pg_map) if has_default_group() else []
    natives = ((group, native) for group in groups for _, native in _natives(group) if _name(native) in _NCCL_NAMES)
    return {group.group_name: native._get_sequence_number_for_group() for group, native in natives}


def has_backend_error() -> bool:
    """PyTorch's watchdog notes an error before it aborts, and so before any collective returns garbage."""
    return any(nccl.watchdog_error(native) for native in _all_natives() if _name(native) in _NCCL_NAMES)


def _all_natives() -> list[Any]:
    groups = list(_module()._world.pg_map) if has_default_group() else []
    return [native for group in groups for _, native in _natives(group)]


def _name(native: Any) -> str:
    """Empty for a backend that is written in Python, which may lack any method."""
    return str(native.name()) if type(native).__module__.startswith("torch.") else ""


def flush_gloo() -> None:
    """Wait for this rank's async collectives. For a script's own thread, so it adds no hooks."""
    gloo, states = Gloo(), []
    for group in list(_module()._world.pg_map):
        for device, native in _natives(group):
            if gloo.serves(native):
                states.append(gloo.state(GroupInfo(gloo, group.group_name, "", [], device, None), native))
    gloo.flush(states)


class Torch:
    """The rank's place, its adapters and what we know of its groups. A failed call costs its feature and a warning."""

    def __init__(self, place: tuple[int, int] | None, warn: Callable[[str], None]) -> None:
        self.place = place  # The rank and the world's size. If unknown, those of the first group.
        self.own_numbering = False  # The script numbers its ranks in a way of its own.
        self.failure = ""  # Why the groups could not be listed, the last time.
        self.arguments = Arguments()
        self._warn = warn
        self._infos: weakref.WeakKeyDictionary[Any, list[GroupInfo]] = weakref.WeakKeyDictionary()
        self._unknown: dict[tuple[str, bool], Backend] = {}

    @property
    def loaded(self) -> bool:
        # One of the module's last functions: until then it is still being imported.
        return hasattr(_module(), "_get_process_group_store")

    @functools.cached_property
    def backends(self) -> list[Backend]:
        """Those that we can read and that this torch has. Only once it is loaded."""
        return [Gloo(), *(adapter() for adapter in (OldNccl, NewNccl) if adapter.is_built())]

    def groups(self) -> list[GroupState]:
        try:
            states, self.failure = self._groups(), ""
        except Exception as error:
            states, self.failure = [], f"{type(error).__name__}: {error}"
        return states

    def release(self) -> None:
        """Take our hooks off the groups that the script has left open."""
        for group, infos in list(self._infos.items()):
            for info in infos:
                with contextlib.suppress(Exception):
                    info.backend.release(group, _native(group, info.device))

    def abort(self) -> bool:
        return self.guarded("abort communicators", self._abort, False)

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
        if not inside or self.own_numbering or self.failure:
            return None
        return self.guarded("read calls from the stack", lambda: self._call(inside), None)

    def guarded(self, feature: str, function: Callable[[], _T], fallback: _T) -> _T:
        try:
            return function()
        except Exception as error:
            self._warn(f"cannot {feature} with this version of torch: {type(error).__name__}: {error}")
            return fallback

    def _abort(self) -> bool:
        groups = list(_module()._world.pg_map)
        backends = [info.backend for group in groups for info in self._infos_of(group) if info.backend.can_abort]
        if len(backends) < 2:
            _module()._abort_process_group()
        else:
            backends[0].abort_together(groups)
        return True

    def _groups(self) -> list[GroupState]:
        if not self.loaded:
            return []
        if not self.arguments.installed:
            self.guarded("note roots and splits", lambda: self.arguments.install(_module()), None)
        states = []
        for group in list(_module()._world.pg_map):
            if group not in self._infos and (infos := self._describe(group)) is not None:
                self._infos[group] = infos
            states += [info.backend.state(info, _native(group, info.device)) for info in self._infos.get(group, ())]
        return states

    def _describe(self, group: Any) -> list[GroupInfo] | None:
        """None while the main thread is still registering the group, or is destroying it."""
        world = _module()._world
        default, ranks, config = world.default_pg, world.pg_group_ranks.get(group), world.pg_backend_config.get(group)
        if default is None or ranks is None or config is None:
            return None
        place = (default.rank(), default.size())
        self.place = self.place or place
        self.own_numbering = place != self.place
        if self.own_numbering:
            return []
        asked_for = dict(part.split(":", 1) for part in config.split(",") if ":" in part)  # By type of device.
        names, members = (world.pg_names.get(group, ""), _description(group)), sorted(ranks, key=ranks.get)
        infos: dict[str, GroupInfo] = {}
        for device, native in _natives(group):
            backend = self._adapter(native, asked_for, device)
            if backend.kind not in infos or backend.on_gpu:
                infos[backend.kind] = info = GroupInfo(backend, *names, members, device, getattr(native, "uid", None))
                backend.adopt(info, group, native)
        return list(infos.values())

    def _adapter(self, native: Any, asked_for: dict[str, str], device: Any) -> Backend:
        if known := next((backend for backend in self.backends if backend.serves(native)), None):
            return known
        device_type = device.type if device else next(iter(asked_for), "")
        kind = unknown.kind_of(native, asked_for.get(device_type, "unnamed"))
        # A backend that serves both kinds of device may be meant for the CPU alone.
        for_gpus = asked_for.get("cpu") != asked_for.get("cuda") or sys.modules["torch"].cuda.is_initialized()
        on_gpu = device_type == "cuda" and for_gpus
        return self._unknown.setdefault((kind, on_gpu), unknown.UnknownBackend(kind, on_gpu=on_gpu))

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


def _natives(group: Any) -> list[tuple[Any, Any]]:
    """Each device and its backend. A group that is written in Python has neither, and is its own backend."""
    return [(device, _native(group, device)) for device in group._device_types or [None]]


def _native(group: Any, device: Any) -> Any:
    native = group._get_backend(device) if device else group
    return getattr(native, "wrapped_pg", native)  # TORCH_DISTRIBUTED_DEBUG=DETAIL adds a wrapper.


def _description(group: Any) -> str:
    return str(group.group_desc) if group._device_types else ""
