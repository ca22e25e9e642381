"""How long a rank may keep others waiting."""

from __future__ import annotations

from dataclasses import dataclass

from nccl_supervisor.proto.timeouts import DEFAULT_HANG_TIMEOUT_S, default_busy_timeout_s
from nccl_supervisor.proto.v1.observation_pb2 import Frame

# A wait's own limit gets this long to fire, since the script may catch that and go on.
OWN_LIMIT_FIRES_S = 2.0
# A limit of this length is a way to write "for ever".
ENDLESS_LIMIT_S = 24 * 3600.0
_LONG_GROUP_TIMEOUT_S = 1800.0


@dataclass(frozen=True)
class Limits:
    """The timeouts of one attempt. The first three are None unless the user gave them."""

    hang_timeout_s: float | None = None
    busy_timeout_s: float | None = None
    stall_timeout_s: float | None = None
    node_timeout_s: float = 30.0
    restart_left: bool = True
    last_hang: tuple[str, int] | None = None  # The file and line at which the last attempt hung.

    @property
    def depends_on_line(self) -> bool:
        """An idle rank's timeout is not known until its line is."""
        return self.hang_timeout_s is None and self.last_hang is not None

    @property
    def report_s(self) -> float:
        """After this we report what may be a hang, and may as well be meant."""
        return DEFAULT_HANG_TIMEOUT_S if self.hang_timeout_s is None else self.hang_timeout_s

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
