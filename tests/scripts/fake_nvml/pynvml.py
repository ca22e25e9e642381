"""Stands in for nvidia-ml-py: two H100s, each split into two MIG devices.

The file `gpu-fault` says what is the matter with the second: JSON that overrides `_HEALTHY`, or one of `_SHORT`.
"errors" maps a call, without its prefix, or "*" to the error that it raises. "first" holds the same for the first GPU.
"""

import json
import threading
from pathlib import Path
from types import SimpleNamespace

NVML_ERROR_NOT_SUPPORTED, NVML_ERROR_NO_PERMISSION, NVML_ERROR_NOT_FOUND, NVML_ERROR_TIMEOUT = 3, 4, 6, 10
NVML_ERROR_GPU_IS_LOST, NVML_ERROR_RESET_REQUIRED, NVML_ERROR_UNKNOWN = 15, 16, 999
NVML_MEMORY_ERROR_TYPE_UNCORRECTED, NVML_VOLATILE_ECC, nvmlEventTypeXidCriticalError = 1, 0, 8
NVML_CLOCK_SM = 1

_TEXTS = {3: "Not Supported", 4: "Insufficient Permissions", 15: "GPU is lost", 999: "Unknown Error"}
_HEALTHY = {
    "model": "Test GPU",
    "capability": [9, 0],
    "ecc": 0,
    "rows": [0, 0, 0, 0],  # Remapped for correctable errors, for uncorrectable ones, pending, failed.
    "action": 0,  # None for a driver that has no such field.
    "xids": [],
    "instance": 0xFFFFFFFF,  # Where the Xids come from.
    "errors": {},
    "throttle_reasons": 0,
}
_SHORT = {
    "": {},
    "lost": {"errors": {"*": NVML_ERROR_GPU_IS_LOST}},
    "unknown": {"errors": {"*": NVML_ERROR_UNKNOWN}},
    "ecc": {"ecc": 2, "capability": [7, 0]},
    "contained-ecc": {"ecc": 2, "rows": [0, 1, 1, 0], "action": 4},
    "no-ecc": {"errors": {"GetTotalEccErrors": NVML_ERROR_NOT_SUPPORTED}},
}
unstick = threading.Event()  # Ends a call whose error is "hang".


class NVMLError(Exception):
    def __init__(self, value):
        super().__init__(_TEXTS.get(value, f"error {value}"))
        self.value = value


def _state(index, call=None):
    text = Path("gpu-fault").read_text().strip() if Path("gpu-fault").exists() else ""
    fault = _SHORT[text] if text in _SHORT else json.loads(text)
    state = _HEALTHY | (fault if index == 1 else fault.get("first", {}))
    error = call and state["errors"].get(call, state["errors"].get("*"))
    if error == "hang":
        unstick.wait()
    elif error:
        raise NVMLError(error)
    return state


def nvmlInit():
    _state(0, "Init")


def nvmlDeviceGetCount():
    return 2


def nvmlDeviceGetHandleByIndex(index):
    _state(index, "GetHandleByIndex")
    return SimpleNamespace(index=index, uuid=f"GPU-{'ab'[index] * 8}")


def nvmlDeviceGetHandleByUUID(uuid):
    if uuid not in (uuids := [f"GPU-{letter * 8}" for letter in "ab"]):
        raise NVMLError(NVML_ERROR_NOT_FOUND)
    return nvmlDeviceGetHandleByIndex(uuids.index(uuid))


def nvmlDeviceGetIndex(device):
    return device.index


def nvmlDeviceGetCurrentClocksThrottleReasons(device):
    return _state(device.index, "GetCurrentClocksThrottleReasons")["throttle_reasons"]


def nvmlDeviceGetClockInfo(device, _):
    return 600 if nvmlDeviceGetCurrentClocksThrottleReasons(device) else 1980


def nvmlDeviceGetMaxClockInfo(*_):
    return 1980


def nvmlDeviceGetUUID(device):
    _state(device.index, "GetUUID")
    return device.uuid


def nvmlDeviceGetName(device):
    return _state(device.index, "GetName")["model"]


def nvmlDeviceGetMemoryInfo(device):
    _state(device.index, "GetMemoryInfo")


def nvmlDeviceGetCudaComputeCapability(device):
    return tuple(_state(device.index, "GetCudaComputeCapability")["capability"])


def nvmlDeviceGetTotalEccErrors(device, *_):
    return _state(device.index, "GetTotalEccErrors")["ecc"]


def nvmlDeviceGetRemappedRows(device):
    return tuple(_state(device.index, "GetRemappedRows")["rows"])


def nvmlDeviceGetFieldValues(device, fields):
    action = _state(device.index, "GetFieldValues")["action"] if fields == [230] else None
    status = NVML_ERROR_NOT_SUPPORTED if action is None else 0
    return [SimpleNamespace(nvmlReturn=status, value=SimpleNamespace(uiVal=action or 0))]


def nvmlDeviceGetMaxMigDeviceCount(device):
    _state(device.index, "GetMaxMigDeviceCount")
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(device, slot):
    _state(device.index, "GetMigDeviceHandleByIndex")
    if slot not in (1, 2):
        raise NVMLError(NVML_ERROR_NOT_FOUND)
    return SimpleNamespace(index=device.index, uuid=f"MIG-{'ab'[device.index]}{slot}000000", instance=slot)


def nvmlDeviceGetGpuInstanceId(device):
    return device.instance


def nvmlEventSetCreate():
    return SimpleNamespace(index=None, delivered=0)


def nvmlDeviceRegisterEvents(device, _, events):
    events.index, events.delivered = device.index, len(_state(device.index, "RegisterEvents")["xids"])


def nvmlEventSetWait_v2(events, _):
    state = _state(events.index)
    if events.delivered >= len(state["xids"]):
        raise NVMLError(NVML_ERROR_TIMEOUT)
    events.delivered += 1
    return SimpleNamespace(eventData=state["xids"][events.delivered - 1], gpuInstanceId=state["instance"])
