"""The driver's numbered errors: which of them matter, after NVIDIA's Xid catalogue, and those that a GPU has had."""

from __future__ import annotations

import contextlib
from typing import Any

from nccl_supervisor.agent.probes.gpus import Gpu

# The catalogue asks for a reset or a reboot after each of these, whatever the circumstances.
FATAL = {
    46: "the GPU stopped processing",
    62: "a microcontroller halted",
    64: "a memory row could not be remapped",
    79: "the GPU has fallen off the bus",
    95: "uncontained ECC error",
    110: "security fault",
    119: "the GPU's processor timed out",
    120: "error in the GPU's processor",
    136: "link training failed",
    140: "unrecovered ECC error",
    143: "the GPU could not be initialised",
    151: "key rotation failed",
    155: "an NVLink was taken down",
    156: "a part of the GPU was retired",
    158: "fatal timeout",
}
DOUBLE_BIT, OLD_NVLINK = 48, 74
NVLINK = {OLD_NVLINK, *range(144, 151)}
# With a double-bit error, these say that the driver has dealt with it.
HANDLED = {63, 94}
# A GPU may be sound after these. The number alone does not tell, and NVML gives us no more of the message.
DOUBTFUL = {
    DOUBLE_BIT: "double-bit ECC error",
    63: "a memory row is to be remapped",
    94: "contained ECC error",
    109: "a context switch timed out",  # The catalogue says to reset, but a program can cause it.
    154: "the driver changed its recovery action",  # Also back to none.
} | dict.fromkeys(NVLINK, "NVLink error")
# The rest, such as 13, 31 and 43, are usually the program's fault.

_WHOLE_GPU = 0xFFFFFFFF
_MAX_EVENTS = 1000


def describe(xids: set[int]) -> str:
    return "; ".join(f"{xid}, {FATAL.get(xid) or DOUBTFUL[xid]}" for xid in sorted(xids))


class XidWatch:
    """The Xids that one GPU has had. Each GPU has its own event set, since a lost one cannot claim its events."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._events: Any = None
        self._registered = False
        self._seen: set[tuple[int, int]] = set()  # With the MIG instance that each came from.

    def start(self) -> None:
        """The driver tells only of those that happen from now on."""
        nvml = self._gpu.nvml
        if self._events is None:
            self._events = nvml.nvmlEventSetCreate()
        if not self._registered:
            nvml.nvmlDeviceRegisterEvents(self._gpu.handle, nvml.nvmlEventTypeXidCriticalError, self._events)
            self._registered = True

    def read(self, instances: set[int]) -> set[int]:
        """Those so far that concern these MIG instances, or the whole GPU if none is given."""
        nvml = self._gpu.nvml
        with contextlib.suppress(nvml.NVMLError):  # A timeout says that there are no more.
            for _ in range(_MAX_EVENTS if self._registered else 0):
                event = nvml.nvmlEventSetWait_v2(self._events, 0)
                if event.eventData in FATAL or event.eventData in DOUBTFUL:
                    self._seen.add((event.eventData, event.gpuInstanceId))
        return {xid for xid, instance in self._seen if not instances or instance in (*instances, _WHOLE_GPU)}
