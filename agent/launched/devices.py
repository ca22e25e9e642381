"""How many workers a node runs when it is given a kind of device rather than a number."""

from __future__ import annotations

import os
import subprocess
import sys
from pathlib import Path

from nccl_supervisor.agent.launched.launch import LaunchError

_COUNTER = Path(__file__).parents[1] / "helpers" / "count_devices.py"


def count_workers(kind: str) -> int:
    if kind == "cpu":
        return len(os.sched_getaffinity(0))
    result = subprocess.run([sys.executable, _COUNTER, kind], capture_output=True, text=True, check=False)
    cure = "Give a number, or one of auto, cpu and gpu."
    if result.returncode:
        cause = (result.stderr.splitlines() or [f"status {result.returncode}"])[-1]
        raise LaunchError(f"--nproc-per-node={kind}: {cause}. {cure}")
    if not (count := int(result.stdout.splitlines()[-1])):
        raise LaunchError(
            f"--nproc-per-node={kind}: torch sees no such device here. Check the driver, or give a number."
        )
    return count
