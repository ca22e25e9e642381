"""The GPUs that NVML counts, whether each still answers, and which of them `CUDA_VISIBLE_DEVICES` gives to the job."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

_INDEX = re.compile(r"\+?(\d+)")  # CUDA ignores what follows the digits.
_OLD_MIG_NAME = re.compile(r"MIG-(GPU-[^/]+)/(\d+)/\d+")


def says_lost(nvml: Any, error: Exception) -> bool:
    return getattr(error, "value", None) in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED)


@dataclass(eq=False)
class Gpu:
    """One GPU's identity and whether it answers. A lost GPU cannot say who it is, so what it once said is kept."""

    nvml: Any
    index: int
    handle: Any = None
    uuid: str = ""
    model: str = ""
    instances: dict[str, int] | None = None  # The GPU instance of each MIG device, by UUID. None until listed.
    error: str = ""  # Why it does not answer now.
    lost: bool = False
    forbidden: bool = False
    _told_its_memory: bool = False

    def refresh(self, *, with_instances: bool) -> None:
        nvml = self.nvml
        self.error, self.lost, self.forbidden = "", False, False
        try:
            self.handle = nvml.nvmlDeviceGetHandleByIndex(self.index)
            with contextlib.suppress(nvml.NVMLError):
                self.uuid = self.uuid or nvml.nvmlDeviceGetUUID(self.handle)
            with contextlib.suppress(nvml.NVMLError, UnicodeError):
                self.model = self.model or nvml.nvmlDeviceGetName(self.handle)
            if with_instances and self.instances is None:
                with contextlib.suppress(nvml.NVMLError):
                    self.instances = self._list_instances()
            self._ask_the_hardware()
        except nvml.NVMLError as error:
            self.error = str(error)
            # Many drivers say no more than "Unknown Error" of a GPU that has fallen off the bus.
            self.lost = says_lost(nvml, error) or error.value == nvml.NVML_ERROR_UNKNOWN
            self.forbidden = error.value == nvml.NVML_ERROR_NO_PERMISSION

    def _ask_the_hardware(self) -> None:
        """A handle can outlive its GPU. Some healthy GPUs never answer this, so one must have answered before."""
        nvml = self.nvml
        try:
            nvml.nvmlDeviceGetMemoryInfo(self.handle)
            self._told_its_memory = True
        except nvml.NVMLError as error:
            if says_lost(nvml, error) or (self._told_its_memory and error.value == nvml.NVML_ERROR_UNKNOWN):
                raise

    def _list_instances(self) -> dict[str, int]:
        nvml, found = self.nvml, {}
        try:
            slots = nvml.nvmlDeviceGetMaxMigDeviceCount(self.handle)
        except nvml.NVMLError as error:
            if error.value != nvml.NVML_ERROR_NOT_SUPPORTED:
                raise
            slots = 0
        for slot in range(slots):
            try:
                device = nvml.nvmlDeviceGetMigDeviceHandleByIndex(self.handle, slot)
                found[nvml.nvmlDeviceGetUUID(device)] = nvml.nvmlDeviceGetGpuInstanceId(device)
            except nvml.NVMLError as error:
                if error.value not in (nvml.NVML_ERROR_NOT_FOUND, nvml.NVML_ERROR_NOT_SUPPORTED):
                    raise
        return found


@dataclass
class Share:
    """The part of a GPU that the job has."""

    gpu: Gpu
    certain: bool = True  # If not, the GPU may be another job's.
    instances: set[int] = field(default_factory=set)  # Under MIG. Empty for the whole GPU.


class VisibleGpus:
    """Every GPU that NVML has counted, and the names in `CUDA_VISIBLE_DEVICES`."""

    def __init__(self, nvml: Any, environment: Mapping[str, str]) -> None:
        self._nvml = nvml
        visible = environment.get("CUDA_VISIBLE_DEVICES")
        self._names = None if visible is None else _valid_names(visible)
        self._in_bus_order = environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID"
        self._gpus: list[Gpu] = []

    def find(self) -> tuple[list[Share], list[str]]:
        """The job's GPUs as they are now, and the UUIDs that match no GPU."""
        if self._names == []:
            return [], []
        self._gpus += [Gpu(self._nvml, index) for index in range(len(self._gpus), self._nvml.nvmlDeviceGetCount())]
        for gpu in self._gpus:
            gpu.refresh(with_instances=any(name.startswith("MIG-") for name in self._names or ()))
        if self._names is None:
            return [Share(gpu) for gpu in self._gpus], []
        found, unmatched = self._by_index(self._names), []
        for name in self._names:
            if not _INDEX.match(name):
                shares = self._by_uuid(name) or self._by_elimination(name)
                found += shares
                unmatched += [] if shares else [name]
        merged: dict[int, Share] = {}
        for share in found:
            kept = merged.setdefault(share.gpu.index, share)
            kept.certain |= share.certain
            kept.instances |= share.instances
        return [merged[index] for index in sorted(merged)], unmatched

    def _by_index(self, names: list[str]) -> list[Share]:
        counted = [gpu for gpu in self._gpus if not gpu.forbidden]  # NVML counts those, and CUDA does not.
        indexes = [int(match[1]) for name in names if (match := _INDEX.match(name))]
        named = {counted[index] for index in itertools.takewhile(lambda index: index < len(counted), indexes)}
        # CUDA puts the fastest first, so among several models its numbers need not be NVML's.
        one_model = len({gpu.model for gpu in counted if gpu.model}) <= 1
        return [Share(gpu, certain=self._in_bus_order or one_model or len(named) == len(counted)) for gpu in named]

    def _by_uuid(self, name: str) -> list[Share]:
        """Not by NVML's own search, which fails if any GPU is lost, and takes no shortened UUID."""
        old = _OLD_MIG_NAME.fullmatch(name)
        shares = []
        for gpu in self._gpus:
            if gpu.uuid.startswith(old[1] if old else name):
                shares.append(Share(gpu, instances={int(old[2])} if old else set()))
            elif own := {number for uuid, number in (gpu.instances or {}).items() if uuid.startswith(name)}:
                shares.append(Share(gpu, instances=own))
        return shares

    def _by_elimination(self, name: str) -> list[Share]:
        """A UUID that no GPU reports must belong to one of those that could not tell theirs."""
        of_instance = name.startswith("MIG-") and not _OLD_MIG_NAME.fullmatch(name)
        silent = [gpu for gpu in self._gpus if (gpu.instances is None if of_instance else not gpu.uuid)]
        certain = all(gpu.lost or gpu.forbidden for gpu in silent)
        return [Share(gpu, certain) for gpu in silent if gpu.lost]


def _valid_names(visible: str) -> list[str]:
    """CUDA stops at the first that is not, such as -1."""
    names = (name.strip() for name in visible.split(","))
    return list(itertools.takewhile(lambda name: _INDEX.match(name) or name.startswith(("GPU-", "MIG-")), names))
