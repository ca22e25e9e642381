"""Stands in for nvidia-ml-py: two GPUs, of which the second has the fault that the file `gpu-fault` names."""

from pathlib import Path
from types import SimpleNamespace

NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_TIMEOUT, NVML_ERROR_GPU_IS_LOST, NVML_ERROR_RESET_REQUIRED = 3, 10, 15, 16
NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC, nvmlEventTypeXidCriticalError = 1, 0, 8
_delivered = []


class NVMLError(Exception):
    def __init__(self, value, text):
        super().__init__(text)
        self.value = value


def _fault():
    return Path("gpu-fault").read_text().strip() if Path("gpu-fault").exists() else ""


def nvmlDeviceGetHandleByIndex(index):
    if index == 1 and _fault() == "lost":
        raise NVMLError(NVML_ERROR_GPU_IS_LOST, "GPU is lost")
    return index


def nvmlDeviceGetTotalEccErrors(device, *_):
    if _fault() == "no-ecc":
        raise NVMLError(NVML_ERROR_NOT_SUPPORTED, "Not Supported")
    return 2 if device == 1 and _fault() == "ecc" else 0


def nvmlEventSetWait_v2(*_):
    if _delivered or not _fault().startswith("xid"):
        raise NVMLError(NVML_ERROR_TIMEOUT, "Timeout")
    _delivered.append(_fault())
    return SimpleNamespace(device=1, eventData=int(_fault()[3:]))


def __getattr__(name):
    answers = {"nvmlInit": None, "nvmlDeviceGetCount": 2, "nvmlDeviceGetName": "Test GPU", "nvmlDeviceGetIndex": 1}
    answers |= {"nvmlDeviceGetUUID": "GPU-0", "nvmlEventSetCreate": "events", "nvmlDeviceRegisterEvents": None}
    if name not in answers:
        raise AttributeError(name)
    return lambda *_: answers[name]
