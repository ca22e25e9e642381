"""Prints the number of workers for `--nproc-per-node=KIND`, counted by torch as torchrun would."""

import os
import sys


def count(kind: str) -> int:
    import torch

    if kind == "auto":
        return torch.accelerator.device_count() if torch.accelerator.is_available() else len(os.sched_getaffinity(0))
    devices = getattr(torch, "cuda" if kind == "gpu" else kind, None)
    if devices is None or not hasattr(devices, "device_count"):
        sys.exit("torch knows no such device")
    return int(devices.device_count()) if devices.is_available() else 0


if __name__ == "__main__":
    print(count(sys.argv[1]))
