"""Notes when the script last wrote a checkpoint, so that the work since then can be put on the bill of a fault.

A small save is over between two polls. But `torch.save` asks every registered package where each storage lives, and
ours notes the time and leaves the answer to the others. Other writers are seen if a heartbeat finds them at work.
"""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable

from nccl_supervisor.ncclext.shared import frames, reading
from nccl_supervisor.ncclext.shared.messages import Saves

_PRIORITY = -4177  # Before torch's own. No other package may have the same, or torch cannot sort them.
_SAME_SAVE_S = 0.1
# These use torch.save to pickle a tensor or to send it, and write no checkpoint.
_NOT_CHECKPOINTS = ("/torch/storage.py", "/torch/distributed/optim/", "/torch/_", "/nccl_supervisor/ncclext/")


class SaveWatch:
    """When a save was last seen, and whether the agent knows."""

    def __init__(self, wake: Callable[[], None]) -> None:
        self.is_told = False
        self._wake = wake
        self._is_registered = False
        self._saved_at: float | None = None

    def look_at_main_thread(self) -> None:
        if reading.in_save(frames.places(frames.steps(frames.main_frame()))):
            self._saved_at, self.is_told = time.monotonic(), False

    def news(self) -> Saves | None:
        module = sys.modules.get("torch.serialization")
        if not self._is_registered and hasattr(module, "load"):  # By then the module has registered its own.
            self._is_registered = True
            if register := getattr(module, "register_package", None):
                # A forked trainer has its wrapper's entry too.
                register(_PRIORITY - os.getpid(), self._tag, lambda _storage, _location: None)
        if self.is_told or not self._is_registered:
            return None
        self.is_told = True
        return {"since_last_s": None if self._saved_at is None else time.monotonic() - self._saved_at}

    def _tag(self, _storage: object) -> None:
        now, caller = time.monotonic(), sys._getframe().f_back
        if self._saved_at is not None and now - self._saved_at < _SAME_SAVE_S:
            return
        while caller and caller.f_code.co_filename.endswith("/torch/serialization.py"):
            caller = caller.f_back
        if not (caller and any(part in caller.f_code.co_filename for part in _NOT_CHECKPOINTS)):
            self._saved_at, self.is_told = now, False
            self._wake()  # The script may die before the next poll.
