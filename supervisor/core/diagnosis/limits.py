"""How long a rank may keep others waiting."""

from __future__ import annotations

import math
from dataclasses import dataclass

from nccl_supervisor.proto.timeouts import default_busy_timeout_s
from nccl_supervisor.proto.v1.observation_pb2 import Collective, Frame, Look
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView

DEFAULT_HANG_TIMEOUT_S = 60.0
_LONG_GROUP_TIMEOUT_S = 1800.0


@dataclass(frozen=True)
class Limits:
    """The first three are None unless the user gave them."""

    hang_timeout_s: float | None = None
    busy_timeout_s: float | None = None
    stall_timeout_s: float | None = None
    node_timeout_s: float = 30.0
    restart_left: bool = True
    last_hang: tuple[str, int] | None = None  # The file and line at which the last attempt hung.

    def busy_s(self, group_timeout_s: float) -> float:
        if self.busy_timeout_s is not None:
            return self.busy_timeout_s
        return max(default_busy_timeout_s(group_timeout_s), self.hang_timeout_s or 0.0)

    def idle_s(self, group_timeout_s: float, site: Frame | None) -> float:
        if self.hang_timeout_s is not None:
            return self.hang_timeout_s
        # Where acting early gains little, or the wait may be the script's intent, be as patient as PyTorch.
        repeated = site is not None and (site.file, site.line) == self.last_hang
        if not self.restart_left or repeated or group_timeout_s > _LONG_GROUP_TIMEOUT_S:
            return self.busy_s(group_timeout_s)
        return min(DEFAULT_HANG_TIMEOUT_S, self.busy_s(group_timeout_s))


def idle_for_s(view: RankView) -> float:
    """How long the rank has shown no sign of work. 0 if it is working, or if we cannot tell."""
    if not view.seen.HasField("activity") or has_gpu_work(view) or view.lost:
        return 0.0
    if view.look and view.look.doing in (Look.SAVING, Look.NETWORK_CALL):
        return 0.0
    activity = view.seen.activity
    return 0.0 if activity.cpu or activity.disk or activity.network else min(activity.idle_s, view.timed_s)


def has_gpu_work(view: RankView) -> bool:
    syncing = view.look is not None and view.look.doing == Look.GPU_SYNC
    return syncing or any(entry.state == Collective.QUEUED for entry in view.unfinished)


def time_left_s(waited_s: float, idle_s: float, *, idle_limit_s: float, busy_limit_s: float) -> float:
    """Until a verdict, if nothing changes. Idleness counts only while somebody waits."""
    idle_left_s = idle_limit_s - min(waited_s, idle_s) if idle_s else math.inf
    return min(idle_left_s, busy_limit_s - waited_s)
