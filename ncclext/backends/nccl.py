"""What PyTorch's two NCCL backends share."""

from __future__ import annotations

from typing import Any

from nccl_supervisor.ncclext.backends.base import Backend, GroupInfo, GroupState
from nccl_supervisor.ncclext.backends.entries import Unit, is_finished
from nccl_supervisor.ncclext.shared import settings


class Nccl(Backend):
    """Holds the settings as they were when the newest group was made. A script may change them until then."""

    kind = "nccl"
    on_gpu = True
    can_abort = True
    _timing = False
    _blocking_wait = False

    def adopt(self, info: GroupInfo, group: Any, native: Any) -> None:
        self._timing, self._blocking_wait = settings.timing(), settings.blocking_wait()
        self.error_handling = "blocking wait" if self._blocking_wait else f"async {settings.error_mode()}"

    def state(self, info: GroupInfo, native: Any) -> GroupState:
        timeout_s = native.options._timeout.total_seconds()
        return GroupState(info, native._get_sequence_number_for_group(), timeout_s, watchdog_error(native))

    @property
    def counters_stand_still(self) -> bool:
        return self._blocking_wait  # It is the watchdog that keeps them, and then there is none.

    def progress(self, info: GroupInfo | None, unit: Unit) -> str:
        if self._blocking_wait:
            return "UNKNOWN"
        return "FINISHED" if is_finished(unit) else "QUEUED" if self._is_queued(info, unit) else "RUNNING"

    def _is_queued(self, info: GroupInfo | None, unit: Unit) -> bool:
        """Whether the GPU is known not to have reached this unfinished unit."""
        raise NotImplementedError


def watchdog_error(native: Any) -> str:
    error: str = native.get_error().name
    return "" if error == "SUCCESS" else error
