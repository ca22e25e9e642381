"""When to take a deep look for the line of an awaited rank that holds the GIL, and so cannot answer a light one.

A deep look has faulthandler dump every silent rank of the nodes that it goes to. That reads frames without a lock,
which could crash a rank whose frames change at that moment. So all of those ranks must be idle, or have done nothing
but compute through a long wait. A rank that moves bytes may be saving, and is never dumped for this.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

from nccl_supervisor.proto.v1.observation_pb2 import RankObservation
from nccl_supervisor.supervisor.core.diagnosis.diagnose import Diagnosis
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView

_IDLE_S = 3.0
_LONG_WAIT_S = 60.0
_AT_MOST_EVERY_S = 30.0


class StackDumps:
    """For how long ranks with no known line have been awaited, and when the last deep look was."""

    def __init__(self) -> None:
        self._waited_s: float | None = None
        self._dumped_at = -math.inf

    def learn(self, diagnosis: Diagnosis, now: float) -> None:
        views = diagnosis.snapshot.ranks
        lacking = (each for each in diagnosis.countdowns if any(self._lacks_line(views[r], now) for r in each.ranks))
        self._waited_s = max((countdown.waited_s for countdown in lacking), default=None)

    def is_due(self, looked_at: Iterable[RankObservation], now: float) -> bool:
        """Takes the latest observation of each running rank on the nodes that the next look goes to."""
        if self._waited_s is None or now - self._dumped_at < _AT_MOST_EVERY_S:
            return False
        silent = [seen for seen in looked_at if seen.silent and not seen.stopped]
        return bool(silent) and all(_is_safe(seen, self._waited_s) for seen in silent)

    def note_deep_look(self, now: float) -> None:
        self._waited_s, self._dumped_at = None, now

    def _lacks_line(self, view: RankView, now: float) -> bool:
        if not view.seen.silent or view.seen.stopped or view.lost or view.script_ended:
            return False
        # The agent drops a dump when its worker speaks. But a rank can also work, move on and stop without a word.
        return view.site is None or 0 < (view.idle_s or 0) < now - self._dumped_at


def _is_safe(seen: RankObservation, waited_s: float) -> bool:
    activity = seen.activity
    if seen.traced or seen.paused or not seen.HasField("activity") or activity.disk or activity.network:
        return False  # A signal would also stop a rank in its debugger.
    return waited_s >= _LONG_WAIT_S if activity.cpu else activity.idle_s >= _IDLE_S
