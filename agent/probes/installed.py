"""The versions that a vendor asks for first."""

from __future__ import annotations

import contextlib
import platform
import re
from importlib import metadata
from pathlib import Path

_PACKAGES = ("nccl-supervisor", "torch", *(f"nvidia-nccl-cu{major}" for major in (11, 12, 13)))


def versions() -> dict[str, str]:
    found = {}
    for package in _PACKAGES:
        with contextlib.suppress(metadata.PackageNotFoundError, OSError, ValueError):
            found[package] = metadata.version(package) or "unknown"
    found |= {"Python": platform.python_version(), "Linux": f"{platform.release()} {platform.machine()}"}
    with contextlib.suppress(OSError, ValueError):
        if driver := re.search(r"\b\d{3}\.[\d.]+", Path("/proc/driver/nvidia/version").read_text()):
            found["NVIDIA driver"] = driver[0]
    return found
