"""ProcessGroupNCCL2, which "nccl" means from torch 2.15. Hooks around its calls feed its recorder.

The recorder learns of a collective's end up to a second late, and never of its start. `gpu_marks` tells the start.
"""

from __future__ import annotations

import _thread
import ctypes
import functools
import os
import sys
import time
from typing import Any

from nccl_supervisor.ncclext.backends.base import GroupInfo, GroupState, unfinished
from nccl_supervisor.ncclext.backends.entries import Unit, is_finished, retire_overtaken
from nccl_supervisor.ncclext.backends.gpu_marks import HOOK_ID, GpuMarks
from nccl_supervisor.ncclext.backends.nccl import Nccl
from nccl_supervisor.ncclext.backends.recorder import Counters, FlightRecorder, native_module
from nccl_supervisor.ncclext.shared import settings
from nccl_supervisor.ncclext.shared.messages import FENCE_SIGNAL

_NAME = "nccl2"
_CHANGES_TO_GROUPS = tuple(f"{_NAME}:{op}" for op in ("split", "new_window", "reconfigure"))
# Time for a verdict, with the wait for last words and for RAS, and for the fence.
_HOLD_WATCHDOG_S = 10.0


class NewNccl(Nccl):
    """The adapter for the new NCCL backend: its recorder, and the marks that show how far the GPU has come."""

    recorder: FlightRecorder

    def __init__(self) -> None:
        self.recorder = FlightRecorder(
            _NAME,
            lambda *what: native_module()._dump_fr_trace_json(*what, backend=_NAME),
            lambda stacks: native_module()._dump_fr_trace(True, stacks, False, backend=_NAME),
        )
        self._marks = GpuMarks()

    @staticmethod
    def is_built() -> bool:
        return hasattr(native_module(), "ProcessGroupNCCL2")

    def serves(self, native: Any) -> bool:
        return hasattr(native, "register_abort_hook") and native.name() == _NAME

    def adopt(self, info: GroupInfo, group: Any, native: Any) -> None:
        super().adopt(info, group, native)
        if not settings.timing_is_refused():
            self._marks.add(info, group)
        # A group that can be reconfigured is revoked, not aborted, and its script expects to go on.
        if (mode := settings.error_mode()) in ("1", "2") and not native.options.enable_reconfigure:
            native.register_abort_hook(HOOK_ID, functools.partial(_hold_watchdog, ends_process=mode == "1"))

    def release(self, group: Any, native: Any) -> None:
        self._marks.remove(group)
        native.unregister_abort_hook(HOOK_ID)

    def state(self, info: GroupInfo, native: Any) -> GroupState:
        self._marks.add_due_hooks()
        return super().state(info, native)

    def abort_together(self, groups: list[Any]) -> None:
        """Threads would take turns here. In one of NCCL's groups, an abort only tells its kernels to leave."""
        nccl = ctypes.CDLL(sys.modules["torch._C"].__file__, mode=os.RTLD_NOLOAD)  # Finds the NCCL that torch uses.
        nccl.ncclGroupStart()
        try:
            for group in groups:
                group.abort()
        finally:
            nccl.ncclGroupEnd()

    @property
    def fed_by_hooks(self) -> bool:
        return True

    def in_collective(self, counters: Counters) -> bool:
        return unfinished(counters) > self._marks.count_unreached()

    def units(self, info: GroupInfo | None, entries: Unit) -> list[Unit]:
        """Nothing says which sends and receives are one batch. We take those that the GPU reaches together."""
        units = [[entry] for entry in entries if entry["profiling_name"] not in _CHANGES_TO_GROUPS]
        retire_overtaken(units)
        unreached = self._marks.unreached(info)
        batches: list[Unit] = []
        for unit in units:
            both = [*batches[-1][-1:], *unit] if batches else []
            exchanging = both and all(entry["is_p2p"] and not is_finished([entry]) for entry in both)
            if exchanging and len({entry["op_id"] in unreached for entry in both}) == 1:
                batches[-1] += unit
            else:
                batches.append(unit)
        return batches

    def refresh(self, groups: dict[GroupInfo, list[Unit]]) -> None:
        for info, units in groups.items():
            units[:] = self.units(info, [entry for unit in units for entry in unit])

    def _is_queued(self, info: GroupInfo | None, unit: Unit) -> bool:
        return unit[0]["op_id"] in self._marks.unreached(info)


@functools.cache  # Torch calls its hooks more than once for one failure.
def _hold_watchdog(*, ends_process: bool) -> None:
    """Runs on the watchdog's thread. In modes 1 and 2 that aborts next, and the script would get a wrong tensor."""
    if ends_process:
        _thread.interrupt_main(FENCE_SIGNAL)  # type: ignore[arg-type]
    time.sleep(_HOLD_WATCHDOG_S)
    if ends_process:  # No supervisor has come.
        os.abort()
