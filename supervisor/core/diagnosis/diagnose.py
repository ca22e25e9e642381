"""Runs the rules on a snapshot. The order here is the order in which one cause outranks another."""

from __future__ import annotations

from dataclasses import dataclass, field

from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Waits
from nccl_supervisor.supervisor.core.rules import (
    crash,
    deadlock,
    hang,
    leaving,
    mismatch,
    network,
    node,
    stall,
    teardown,
)


@dataclass(frozen=True)
class Diagnosis:
    snapshot: Snapshot
    waits: Waits
    verdict: Verdict | None
    countdowns: list[Countdown] = field(default_factory=list)


def diagnose(snapshot: Snapshot, limits: Limits) -> Diagnosis:
    waits = Waits(snapshot)
    if snapshot.failed:
        return Diagnosis(snapshot, waits, _explain_failure(snapshot, waits, limits))
    findings: list[Finding | None] = [
        mismatch.find(snapshot, waits, look_back=False),
        leaving.find(snapshot, waits),
        deadlock.find(snapshot, waits),
        node.find(snapshot, waits, limits),
        *hang.find(snapshot, waits, limits),
        *network.find(snapshot, waits, limits),
        teardown.find(snapshot, waits, limits),
        stall.find(snapshot, waits, limits),
    ]
    verdicts = [finding for finding in findings if isinstance(finding, Verdict)]
    verdict = None
    # A mismatch or deadlock whose minority is still open waits for the other members, until their time is up.
    if any(each.proved for each in verdicts):
        verdict = mismatch.find(snapshot, waits, look_back=True) or verdicts[0]
    return Diagnosis(snapshot, waits, verdict, [finding for finding in findings if isinstance(finding, Countdown)])


def _explain_failure(snapshot: Snapshot, waits: Waits, limits: Limits) -> Verdict:
    timed_out = any(view.timed_out for view in snapshot.ranks.values())
    return (
        mismatch.find(snapshot, waits, look_back=True)
        or crash.find(snapshot, beyond_doubt=True)
        or leaving.find(snapshot, waits)
        or hang.after_timeout(snapshot, waits, limits)
        or crash.find(snapshot, beyond_doubt=False)
        or (deadlock.verdict(snapshot, waits) if waits.cycle and timed_out else None)
        or node.after_error(snapshot)
        or leaving.find_by_elimination(snapshot)
        or network.after_error(snapshot, waits)
        or Verdict(Incident.UNKNOWN, [], "a rank has failed, and the evidence does not say why", proved=False)
    )
