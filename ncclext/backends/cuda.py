"""The few calls that we make into NVIDIA's driver. None loads it, and none creates a context."""

from __future__ import annotations

import contextlib
import ctypes
import os
from collections.abc import Callable, Iterator

_CAPTURE_MODE_RELAXED = 2
_PORTABLE = 0x1
_PORTABLE_AND_MAPPED = _PORTABLE | 0x2


def _driver() -> ctypes.CDLL:
    """Raises OSError if the process has not loaded it."""
    return ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)


def primary_contexts() -> list[bool] | None:
    """Whether each device has one. None if the driver has not been set up, which asking does not change."""
    try:
        driver = _driver()
    except OSError:
        return None
    devices, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    if driver.cuDeviceGetCount(ctypes.byref(devices)) != 0:
        return None
    contexts = []
    for device in range(devices.value):
        driver.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        contexts.append(bool(active.value))
    return contexts


def uuids_in_use() -> list[str]:
    """Of the devices that have a context, as NVML spells them."""
    import uuid  # Every worker loads this file, and few are ever asked.

    found, name = [], ctypes.create_string_buffer(16)
    for device, has_context in enumerate(primary_contexts() or ()):
        if has_context and _driver().cuDeviceGetUuid(name, device) == 0:
            found.append(f"GPU-{uuid.UUID(bytes=name.raw)}")
    return found


def prepare_to_query_events() -> None:
    """For our own thread, before a read in which torch queries CUDA events."""
    contexts = primary_contexts() or []
    if not any(contexts):
        return  # Then there are no events.
    driver, context = _driver(), ctypes.c_void_p()
    # In the default mode a query would break another thread's graph capture.
    if driver.cuThreadExchangeStreamCaptureMode(ctypes.byref(ctypes.c_int(_CAPTURE_MODE_RELAXED))):
        raise RuntimeError("the driver refuses to relax this thread's capture mode")
    # For a thread that has no context, CUDA's runtime may make one on GPU 0. So we borrow the script's.
    driver.cuCtxGetCurrent(ctypes.byref(context))
    if not context.value and driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), contexts.index(True)) == 0:
        driver.cuCtxSetCurrent(context)


def stream_writer() -> Callable[[int, int, int, int], int]:
    """Takes a stream, an address, a value and flags, and returns 0 once the write is queued."""
    prototype = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_uint64, ctypes.c_uint64, ctypes.c_uint)
    return prototype(("cuStreamWriteValue64_v2", _driver()))


def pinned_zeros(size: int) -> int:
    """The address of host memory that any GPU can write to. 0 if the calling thread has no context."""
    address = ctypes.c_void_p()
    with _capture_relaxed():
        failed = _driver().cuMemHostAlloc(ctypes.byref(address), ctypes.c_size_t(size), _PORTABLE_AND_MAPPED)
    return 0 if failed else int(ctypes.memset(address, 0, size))


def pin(address: int, size: int) -> bool:
    """Lets the GPUs copy to and from this memory in the background. The calling thread must have a context."""
    with contextlib.suppress(OSError):
        return not _driver().cuMemHostRegister_v2(ctypes.c_void_p(address), ctypes.c_size_t(size), _PORTABLE)
    return False


def unpin(address: int) -> None:
    _driver().cuMemHostUnregister(ctypes.c_void_p(address))


@contextlib.contextmanager
def _capture_relaxed() -> Iterator[None]:
    mode = ctypes.c_int(_CAPTURE_MODE_RELAXED)
    _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
    try:
        yield
    finally:
        _driver().cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))
