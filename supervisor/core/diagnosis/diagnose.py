"""Runs the rules on a snapshot. The order here is the order in which one cause outranks another."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from nccl_supervisor.proto.v1.observation_pb2 import Collective
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.reasons import Unexplained
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.diagnosis.time_left import Condition, TimeLeft, first_of
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Waits
from nccl_supervisor.supervisor.core.rules import (
    crash,
    deadlock,
    early_exit,
    hang,
    mismatch,
    network,
    node,
    set_up,
    stall,
    standstill,
    teardown,
)


@dataclass(frozen=True)
class Diagnosis:
    """A snapshot, its waits, and what the rules found in it."""

    snapshot: Snapshot
    waits: Waits
    verdict: Verdict | None
    countdowns: list[Countdown] = field(default_factory=list)
    awaited_rank_works: bool = False


def diagnose(snapshot: Snapshot, limits: Limits) -> Diagnosis:
    waits = Waits(snapshot)
    if snapshot.failed:
        return Diagnosis(snapshot, waits, _explain_failure(snapshot, waits, limits))
    findings: list[Finding | None] = [
        set_up.find_unequal_members(snapshot, waits, look_back=False),
        mismatch.find(snapshot, waits, look_back=False),
        early_exit.find(snapshot, waits),
        deadlock.find(snapshot, waits),
        node.find(snapshot, waits, limits),
        *hang.find(snapshot, waits, limits),
        *network.find(snapshot, waits, limits),
        teardown.find(snapshot, waits, limits),
    ]
    if not any(isinstance(finding, Countdown) for finding in findings):
        findings.append(standstill.find(snapshot, waits, limits))
    if limits.stall_timeout_s is not None or not any(findings):
        findings.append(stall.find(snapshot, waits, limits))
    verdicts = [finding for finding in findings if isinstance(finding, Verdict)]
    verdict = None
    # A mismatch or deadlock whose minority is still open waits for the other members, until their time is up.
    if any(each.proved for each in verdicts):
        verdict = _earlier_mismatch(snapshot, waits) or verdicts[0]
    countdowns = [finding for finding in findings if isinstance(finding, Countdown)]
    works = hang.working_rank(snapshot, waits, limits) is not None
    return Diagnosis(snapshot, waits, verdict, _with_one_time_left(snapshot, waits, countdowns), works)


def _earlier_mismatch(snapshot: Snapshot, waits: Waits) -> Verdict | None:
    """Once the attempt is lost, whatever the ranks disagreed on is the likeliest cause."""
    return set_up.find_unequal_members(snapshot, waits, look_back=True) or mismatch.find(
        snapshot, waits, look_back=True
    )


def _with_one_time_left(snapshot: Snapshot, waits: Waits, countdowns: list[Countdown]) -> list[Countdown]:
    """The first timeout to run out ends the attempt, so every countdown that runs gets that time."""
    if not countdowns or any(view.status for view in snapshot.alive if view.script_ended):
        return []  # A script that has asked to fail is a crash in a moment, whatever a timeout says.
    torch_s = min(_torch_timeouts(snapshot, waits), default=math.inf)
    by_torch = TimeLeft(math.inf, torch_s, torch_s, Condition.TORCH_TIMES_OUT)
    first = first_of([*(countdown.time_left for countdown in countdowns), by_torch])
    return [
        replace(each, time_left=first if each.time_left.is_running else each.time_left, torch_left_s=torch_s)
        for each in countdowns
    ]


def _torch_timeouts(snapshot: Snapshot, waits: Waits) -> Iterator[float]:
    """The time left of each. These run on through a hold or a pause, and the user may have set ours above them."""
    for wait in waits.all:
        entry = wait.collective
        # Gloo times each message, so with every member there the collective's age says nothing.
        if entry and entry.state != Collective.CONNECTING and (wait.awaited or entry.backend == "nccl"):
            waited_s, _ = snapshot.longest_wait(wait.waiters)
            if (left_s := wait.timeout_s - waited_s) > 0:
                yield left_s


def _explain_failure(snapshot: Snapshot, waits: Waits, limits: Limits) -> Verdict:
    timed_out = any(view.timed_out for view in snapshot.ranks.values())
    return (
        _earlier_mismatch(snapshot, waits)
        or crash.find(snapshot, certain=True)
        or early_exit.find(snapshot, waits)
        or hang.after_timeout(snapshot, waits, limits)
        or crash.find(snapshot, certain=False)
        or (deadlock.verdict(snapshot, waits) if waits.cycle and timed_out else None)
        or node.after_error(snapshot)
        or early_exit.find_by_elimination(snapshot)
        or set_up.after_refusal(snapshot)
        or network.after_error(snapshot, waits)
        or Verdict(Incident.UNKNOWN, [], Unexplained(), proved=False)
    )
