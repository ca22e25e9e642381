"""Whether and when a companion runs its command again, under `supervisor agent --max-restarts`.

The command's launcher may have restarts of its own, and has all of them anew in each run. The supervisor is told of
both kinds as one budget. A renewal or an operator may change that budget, and each plan says how it stands.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from nccl_supervisor.proto import backoff
from nccl_supervisor.proto.transport import MAX_RESTARTS
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import Offer, Plan


@dataclass
class Reruns:
    """The flags, the reruns used, and how many runs in a row were short."""

    limit: int = 0
    max_backoff_s: float = 0.0
    final_statuses: Collection[int] = ()
    used: int = 0
    short_runs: int = 0
    _per_run: int = 1  # Starts of the workers.
    _changed_limit: int | None = None

    @property
    def any_left(self) -> bool:
        return self.used < self.current_limit

    @property
    def current_limit(self) -> int:
        return self.limit if self._changed_limit is None else self._changed_limit

    def follow(self, plan: Plan) -> None:
        """A supervisor of an earlier release changes no budget."""
        if self.limit and plan.HasField("max_restarts"):
            self._changed_limit = plan.max_restarts // self._per_run

    def add_to(self, offer: Offer) -> None:
        if self.limit:
            self._per_run = per_run = offer.max_restarts + 1
            offer.restarts = min(self.used * per_run + min(offer.restarts, offer.max_restarts), MAX_RESTARTS)
            offer.max_restarts = min((self.limit + 1) * per_run - 1, MAX_RESTARTS)

    def is_due(self, status: int, plan: Plan | None, *, was_interrupted: bool) -> bool:
        """`plan` is what ended the run's last attempt, if it had one.

        A run `was_interrupted` if we ended its last workers for a restart. A shell script may exit with 0 even so.
        """
        if not self.any_left or status in self.final_statuses:
            return False
        if plan and (plan.state == Report.FAILED or (plan.state == Report.SUCCEEDED and not plan.may_be_unfinished)):
            return False
        return status != 0 or was_interrupted

    def charge(self, lasted_s: float) -> float:
        """Returns the back-off."""
        self.used += 1
        self.short_runs = backoff.count_short(self.short_runs, lasted_s)
        return backoff.delay_s(self.short_runs, self.max_backoff_s)
