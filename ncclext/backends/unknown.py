"""Any backend that has no adapter of its own, such as MPI, UCC, a plug-in, or one that torchcomms provides."""

from __future__ import annotations

import contextlib
from typing import Any

from nccl_supervisor.ncclext.backends.base import Backend, GroupInfo, GroupState
from nccl_supervisor.ncclext.backends.nccl import watchdog_error
from nccl_supervisor.ncclext.shared.messages import clip


class UnknownBackend(Backend):
    """The name of a backend without an adapter. We try the calls that any backend may have, and read no recorder."""

    def __init__(self, kind: str, *, on_gpu: bool) -> None:
        self.kind = kind
        self.on_gpu = on_gpu

    def state(self, info: GroupInfo, native: Any) -> GroupState:
        number, timeout_s, error = 0, 0.0, ""
        with contextlib.suppress(Exception):
            number = int(native._get_sequence_number_for_group())
        with contextlib.suppress(Exception):
            timeout_s = native.options._timeout.total_seconds()
        with contextlib.suppress(Exception):
            error = watchdog_error(native)
        return GroupState(info, number, timeout_s, error)


def kind_of(native: Any, asked_for: str) -> str:
    """The name that the script asked for. Torchcomms answers to "nccl" and "gloo" with classes of its own."""
    package = type(native).__module__.partition(".")[0]
    provider = package if package not in ("torch", "__main__") else type(native).__name__
    return clip(f"{asked_for} of {provider}" if asked_for in ("nccl", "gloo") else asked_for, 100)
