"""The variables of PyTorch and NCCL that we set unless the user has, and those that we read."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib.util
import math
import os
import re
import socket
from collections.abc import MutableMapping

_BUFFER_VARIABLES = ("TORCH_FR_BUFFER_SIZE", "TORCH_NCCL_TRACE_BUFFER_SIZE")
_RECORDER_ON_SINCE = (2, 11)
_NEW_NCCL_SINCE = (2, 15)
_ENTRIES = "2000"  # The default of those that have it on.

_NCCLS_RAS_ADDRESS = "localhost:28028"
_IB_TIMEOUT, _IB_RETRIES = 20, 7  # NCCL's defaults.
_IB_TICK_S = 4.096e-6
_IB_SLACK = 4  # Adapters notice a timeout late. Waiting too long costs little: spent retries end in an error.


def set_defaults(environment: MutableMapping[str, str]) -> None:
    # PyTorch's watchdog is the last line of defence. In mode 3 it ends the process; in torchrun's mode 1 it aborts
    # first, and the script runs on for a moment with a wrong tensor.
    _set_torch_default(environment, "NCCL_ASYNC_ERROR_HANDLING", "3")
    # NCCL's threads spin while they wait. Only by their names can that be told from the script's work.
    environment.setdefault("NCCL_SET_THREAD_NAME", "1")
    if "NCCL_RAS_ADDR" not in environment:
        with contextlib.suppress(OSError):
            environment["NCCL_RAS_ADDR"] = "{}:{}".format(*_ras_reservation().getsockname())


@functools.cache
def _ras_reservation() -> socket.socket:
    """By default all jobs of a machine share one port, and any of them may answer on it."""
    reservation = socket.socket()
    reservation.bind(("127.0.0.1", 0))
    # Only now, so that the kernel has chosen a port that nobody shares. We never listen, so NCCL can.
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    return reservation


def prepare_for_torch() -> None:
    """The defaults that depend on this Python's torch. It reads them before there is any object that we could ask."""
    version = _torch_version()
    # Torch 2.9 records nothing of Gloo unless it is asked to.
    if version < _RECORDER_ON_SINCE and not any(name in os.environ for name in _BUFFER_VARIABLES):
        os.environ[_BUFFER_VARIABLES[0]] = _ENTRIES
    # On the old backend only timing tells a GPU that never starts a collective from those that wait in it. On the new
    # one it tells nothing of that, and keeps each collective's tensors alive for up to a second.
    if version < _NEW_NCCL_SINCE:
        _set_torch_default(os.environ, "NCCL_ENABLE_TIMING", "1")


def _set_torch_default(environment: MutableMapping[str, str], old_name: str, value: str) -> None:
    environment.setdefault(f"TORCH_{old_name}", environment.get(old_name, value))


def _torch_version() -> tuple[int, ...]:
    spec = importlib.util.find_spec("torch")
    path = os.path.join(os.path.dirname(spec.origin or ""), "version.py") if spec else os.devnull
    with contextlib.suppress(OSError), open(path) as file:
        if found := re.search(r"__version__ = .(\d+)\.(\d+)", file.read()):
            return int(found[1]), int(found[2])
    return _NEW_NCCL_SINCE  # For which we set nothing.


# PyTorch's


def recorder_switched_off_by() -> str:
    """The variable, if one does."""
    name = next((name for name in _BUFFER_VARIABLES if os.environ.get(name)), "")
    return name if name and os.environ[name].strip() == "0" else ""


def blocking_wait() -> bool:
    return _is_on("NCCL_BLOCKING_WAIT")


def timing() -> bool:
    return _is_on("NCCL_ENABLE_TIMING")


def timing_is_refused() -> bool:
    return bool(_flag("NCCL_ENABLE_TIMING")) and not timing()


def error_mode() -> str:
    return _flag("NCCL_ASYNC_ERROR_HANDLING") or "3"


def _flag(name: str) -> str:
    """Its old name lacks the prefix, and the new one wins."""
    return (os.environ.get(f"TORCH_{name}") or os.environ.get(name) or "").strip()


def _is_on(name: str) -> bool:
    return _flag(name).lower() in ("1", "y", "yes", "t", "true")


# NCCL's


def ras_address() -> str:
    """Empty if the service is off."""
    return _nccl_variable("NCCL_RAS_ADDR") or _NCCLS_RAS_ADDRESS if _nccl_number("NCCL_RAS_ENABLE", 1) else ""


def infiniband_retry_s() -> float:
    """How long InfiniBand or RoCE may retry a packet, in silence, and then succeed."""
    if _nccl_number("NCCL_IB_DISABLE", 0):
        return 0.0
    exponent, retries = _nccl_number("NCCL_IB_TIMEOUT", _IB_TIMEOUT), _nccl_number("NCCL_IB_RETRY_CNT", _IB_RETRIES)
    if not 0 < exponent < 32:
        return math.inf
    return _IB_TICK_S * (1 << exponent) * (max(retries, 0) + 1) * _IB_SLACK


def _nccl_number(name: str, default: int) -> int:
    number = re.match(r"\s*[-+]?\d+", _nccl_variable(name))
    return int(number[0]) if number else default


def _nccl_variable(name: str) -> str:
    """NCCL copies /etc/nccl.conf and the like into the C library's environment, where `os.environ` does not look."""
    getenv = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.c_char_p)(("getenv", ctypes.pythonapi))
    return os.fsdecode(getenv(name.encode()) or b"")
