"""For --standby=gpu: does ahead of time what CUDA, cuBLAS and NCCL do once in every process."""

from __future__ import annotations

import contextlib
import ctypes
import sys
from collections.abc import Sequence
from typing import Any

# What a standby takes, several times over. Training must not be the one to find the GPU full.
_LEAST_FREE_BYTES = 3 << 30
_SIDE = 256


class NoRoomError(Exception):
    """The GPU is too full."""


def warm_up(gpus: Sequence[int]) -> None:
    """Leaves behind a context on each GPU, with kernels loaded. It draws no random numbers and keeps no tensor."""
    torch = sys.modules["torch"]
    for gpu in gpus:
        with torch.cuda.device(gpu):
            if (free := torch.cuda.mem_get_info()[0]) < _LEAST_FREE_BYTES:
                raise NoRoomError(f"GPU {gpu} has only {free >> 20:,} MiB free beside a standby of --standby=gpu")
            _load_common_kernels(torch, torch.device("cuda", gpu))
            _set_up_nccl(gpu)
            torch.cuda.synchronize()
            torch._C._cuda_clearCublasWorkspaces()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()


def _load_common_kernels(torch: Any, device: Any) -> None:
    """CUDA loads a file's kernels at the first use of one. No backward pass: it would start autograd's threads."""
    functional = torch.nn.functional
    for dtype in (torch.float32, torch.bfloat16):
        values = torch.ones(_SIDE, _SIDE, device=device).to(dtype)
        result = functional.linear(values, values, values[0]) + values.t() @ values
        result = functional.gelu(functional.layer_norm(result, (_SIDE,))).softmax(1).square() * values / 2
        torch._foreach_copy_([result], [values])
        torch.cat([result, values]).mean().add(result.sum()).item()
        own = torch.Generator(device)
        values.uniform_(generator=own).normal_(generator=own)


def _set_up_nccl(gpu: int) -> None:
    """Most of the time of a process's first communicator goes to loading kernels, and any communicator does that."""
    nccl, communicator = ctypes.CDLL(sys.modules["torch._C"].__file__), ctypes.c_void_p()
    with contextlib.suppress(AttributeError):  # A torch with NCCL built in hides it.
        if nccl.ncclCommInitAll(ctypes.byref(communicator), 1, ctypes.byref(ctypes.c_int(gpu))) == 0:
            nccl.ncclCommDestroy(communicator)
