"""What follows a verdict: the budget of restarts, the back-off, and the timeouts of the next attempt."""

from __future__ import annotations

import signal

from nccl_supervisor.proto.text import count_text, plain, signal_text
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec, Leaving, Plan
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.job.roster import Node

_SHORT_ATTEMPT_S = 60.0
_RESTARTS_WITHOUT_BACKOFF = 2


class Policy:
    def __init__(self, spec: JobSpec) -> None:
        self.restarts = 0  # Used, counting one that has been decided on.
        self._spec = spec
        self._short_attempts = 0
        self._last_hang: tuple[str, int] | None = None

    @property
    def restart_left(self) -> bool:
        return self.restarts < self._spec.max_restarts

    def judge(self, verdict: Verdict, snapshot: Snapshot, lasted_s: float) -> tuple[Incident.Action.ValueType, Plan]:
        site = snapshot.ranks[verdict.ranks[0]].site if verdict.kind == Incident.HANG else None
        self._last_hang = (site.file, site.line) if site else None
        self._short_attempts = self._short_attempts + 1 if lasted_s < _SHORT_ATTEMPT_S else 0
        if verdict.scripts_returned:
            return Incident.NONE, self.success()
        if verdict.in_teardown or not self.restart_left:
            return Incident.FAIL, failure()
        self.restarts += 1
        return Incident.RESTART, Plan()

    def free_restart(self) -> Plan:
        self._short_attempts = 0
        return Plan()

    def success(self) -> Plan:
        after = f" after {count_text(self.restarts, 'restart')}" if self.restarts else ""
        return Plan(state=Report.SUCCEEDED, text=f"succeeded{after}")

    def backoff_s(self) -> float:
        doublings = min(self._short_attempts - _RESTARTS_WITHOUT_BACKOFF - 1, 30)
        return min(2.0**doublings, self._spec.max_backoff_s) if doublings >= 0 else 0.0

    def limits(self) -> Limits:
        spec = self._spec
        return Limits(
            hang_timeout_s=spec.hang_timeout_s if spec.HasField("hang_timeout_s") else None,
            busy_timeout_s=spec.busy_timeout_s if spec.HasField("busy_timeout_s") else None,
            stall_timeout_s=spec.stall_timeout_s if spec.HasField("stall_timeout_s") else None,
            node_timeout_s=spec.node_timeout_s,
            restart_left=self.restart_left,
            last_hang=self._last_hang,
        )


def failure(reason: str = "") -> Plan:
    return Plan(state=Report.FAILED, exit_status=1, text=f"failed: {reason}" if reason else "failed")


def stop(number: int = signal.SIGTERM, by: str = "") -> Plan:
    return Plan(state=Report.STOPPED, exit_status=128 + number, text=f"was stopped by {by or signal_text(number)}")


def parting(node: Node) -> Plan:
    """How the job ends if it cannot go on without this node."""
    leaving = node.leaving or Leaving()
    return stop(leaving.signal) if leaving.signal else failure(f"{plain(node.name)}: {plain(leaving.reason)}")
