"""Whether this node's GPUs are fit to train. What the machine cannot tell is skipped, never held against it."""

from __future__ import annotations

import asyncio
import concurrent.futures
import contextlib
import enum
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

_CHECK_S = 10.0
# These need a reset or a repair. Others, such as 13, 31 and 43, are usually the program's fault.
_FATAL_XIDS = {
    48: "double-bit ECC error",
    64: "a memory row could not be remapped",
    74: "NVLink error",
    79: "the GPU has fallen off the bus",
    95: "uncontained ECC error",
    119: "the GPU's processor timed out",
    120: "error in the GPU's processor",
    140: "unrecovered ECC error",
}
_MAX_EVENTS = 1000


class Outcome(enum.Enum):
    OK = "ok"
    WARNING = "warning"
    SKIPPED = "skipped"
    FAILED = "FAILED"


@dataclass(frozen=True)
class Check:
    subject: str
    outcome: Outcome
    text: str


def unfitness(checks: list[Check]) -> str:
    return "; ".join(f"{check.subject}: {check.text}" for check in checks if check.outcome is Outcome.FAILED)


class GpuHealth:
    def __init__(self, environment: Mapping[str, str]) -> None:
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        self._visible = None if visible is None else [each.strip() for each in visible.split(",")]
        self._thread = concurrent.futures.ThreadPoolExecutor(1)  # A driver in trouble may never answer.
        self._nvml: Any = None
        self._events: Any = None
        self._watched: set[int] = set()
        self._xids: dict[int, int] = {}  # By GPU.

    async def check(self) -> list[Check]:
        try:
            return await asyncio.wait_for(
                asyncio.wrap_future(self._thread.submit(lambda: list(self._checks()))), _CHECK_S
            )
        except asyncio.TimeoutError:
            return [Check("GPUs", Outcome.SKIPPED, f"the driver did not answer in {_CHECK_S:g} s")]
        except Exception as error:
            return [Check("GPUs", Outcome.SKIPPED, f"NVML cannot tell: {error}")]

    def _checks(self) -> Iterator[Check]:
        if self._nvml is None:
            import pynvml

            pynvml.nvmlInit()
            self._nvml = pynvml
        nvml = self._nvml
        self._read_events()
        for index in range(nvml.nvmlDeviceGetCount()):
            try:
                device = nvml.nvmlDeviceGetHandleByIndex(index)
                if not self._is_visible(index, lambda device=device: nvml.nvmlDeviceGetUUID(device)):  # type: ignore[misc]
                    continue
                name = nvml.nvmlDeviceGetName(device)
                yield from (Check(f"GPU {index}", Outcome.OK, name), self._ecc(index, device), self._xid(index, device))
            except nvml.NVMLError as error:
                if self._is_visible(index, str):
                    outcome = Outcome.FAILED if self._is_lost(error) else Outcome.SKIPPED
                    yield Check(f"GPU {index}", outcome, str(error))

    def _is_visible(self, index: int, uuid: Callable[[], str]) -> bool:
        if self._visible is None or str(index) in self._visible:
            return True
        return any(each.startswith("GPU-") and uuid().startswith(each) for each in self._visible)

    def _is_lost(self, error: Any) -> bool:
        return error.value in (self._nvml.NVML_ERROR_GPU_IS_LOST, self._nvml.NVML_ERROR_RESET_REQUIRED)

    def _ecc(self, index: int, device: Any) -> Check:
        nvml, subject = self._nvml, f"GPU {index} memory"
        try:
            kind = nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
            count = nvml.nvmlDeviceGetTotalEccErrors(device, kind, nvml.NVML_VOLATILE_ECC)
        except nvml.NVMLError as error:
            return Check(subject, Outcome.FAILED if self._is_lost(error) else Outcome.SKIPPED, str(error))
        text = f"{count or 'no'} uncorrectable ECC errors since the last reset"
        return Check(subject, Outcome.FAILED if count else Outcome.OK, text)

    def _xid(self, index: int, device: Any) -> Check:
        nvml, subject = self._nvml, f"GPU {index} Xid"
        if xid := self._xids.get(index):
            return Check(subject, Outcome.FAILED, f"{xid}, {_FATAL_XIDS[xid]}")
        if index not in self._watched:  # The driver tells only of those that happen from now on.
            try:
                self._events = self._events or nvml.nvmlEventSetCreate()
                nvml.nvmlDeviceRegisterEvents(device, nvml.nvmlEventTypeXidCriticalError, self._events)
            except nvml.NVMLError as error:
                return Check(subject, Outcome.SKIPPED, str(error))
            self._watched.add(index)
        return Check(subject, Outcome.OK, "no fatal one since we began to watch")

    def _read_events(self) -> None:
        with contextlib.suppress(self._nvml.NVMLError):  # A timeout says that there are no more.
            for _ in range(_MAX_EVENTS if self._watched else 0):
                event = self._nvml.nvmlEventSetWait_v2(self._events, 0)
                if event.eventData in _FATAL_XIDS:
                    self._xids[self._nvml.nvmlDeviceGetIndex(event.device)] = event.eventData
