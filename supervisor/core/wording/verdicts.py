"""The words for any verdict, countdown or notice. Each takes the snapshot in which its value was found.

mypy reports a missing return if a reason has no case here.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

from nccl_supervisor.proto.text import seconds_text
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.diagnosis.time_left import Condition, TimeLeft
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Notice, Verdict
from nccl_supervisor.supervisor.core.wording import (
    crash,
    deadlock,
    early_exit,
    hang,
    mismatch,
    network,
    node,
    set_up,
    silent_faults,
    stall,
    straggler,
    teardown,
)
from nccl_supervisor.supervisor.core.wording.phrases import Description

_CONDITIONS = {
    Condition.PROVES_IDLE: "{} proves idle",
    Condition.STAYS_IDLE: "{} stays idle",
    Condition.AT_NEW_LINE: "{} is not at the line of the last hang",
    Condition.OTHERS_ARRIVE: "the other ranks arrive",
}


def describe(verdict: Verdict, snapshot: Snapshot) -> Description:
    described = _describe_reason(verdict.reason, verdict.ranks, snapshot)
    if verdict.ras_checked:
        return dataclasses.replace(described, details=[*described.details, network.ras_line(snapshot)])
    return described


def countdown_text(countdown: Countdown, snapshot: Snapshot) -> str:
    text, left = _wait_text(countdown, snapshot), countdown.time_left
    if not left.is_running:
        torch_s = countdown.torch_left_s
        exception = f", except PyTorch's own, which ends the wait in {seconds_text(torch_s)}"
        return f"{text} (no timeout is running{exception if torch_s < math.inf else ''})"
    if left.condition == Condition.TORCH_TIMES_OUT:
        text += "; PyTorch's own timeout comes first"
    return f"{text} ({_time_left_text(left)})"


def notice_text(notice: Notice, snapshot: Snapshot) -> str:
    return countdown_text(notice, snapshot) if isinstance(notice, Countdown) else network.ras_unavailable(notice)


def _describe_reason(reason: reasons.Reason, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    match reason:
        case reasons.Crashed():
            return crash.crashed(reason, ranks, snapshot)
        case reasons.Unexplained():
            return crash.unexplained()
        case reasons.LeftEarly():
            return early_exit.left_early(reason, ranks, snapshot)
        case reasons.LeftOnSignal():
            return early_exit.left_on_signal(reason, ranks, snapshot)
        case reasons.LeftAndPeersFailed():
            return early_exit.left_and_peers_failed(reason, ranks, snapshot)
        case reasons.RaisedAndLeft():
            return early_exit.raised_and_left(reason, ranks, snapshot)
        case reasons.Mismatch():
            return mismatch.mismatch(reason, ranks, snapshot)
        case reasons.UnequalSplits():
            return mismatch.unequal_splits(reason, ranks, snapshot)
        case reasons.UnequalMembers():
            return set_up.unequal_members(reason, snapshot)
        case reasons.SetUpRefused():
            return set_up.refused(reason, snapshot)
        case reasons.Standstill():
            return stall.standstill(reason, snapshot)
        case reasons.HeldUpFromOutside():
            return hang.held_up(reason, ranks, snapshot)
        case reasons.Deadlock():
            return deadlock.deadlock(reason, ranks, snapshot)
        case reasons.Hang():
            return hang.hang(reason, ranks, snapshot)
        case reasons.StuckInTeardown():
            return teardown.stuck(reason, ranks, snapshot)
        case reasons.SilentAfterTraining():
            return teardown.silent(reason, ranks, snapshot)
        case reasons.CollectiveStuck():
            return network.stuck(reason, snapshot)
        case reasons.CollectiveFailed():
            return network.failed(reason, snapshot)
        case reasons.NodeLost():
            return node.lost(reason, ranks, snapshot)
        case reasons.NodeLostAndPeersFailed():
            return node.lost_and_peers_failed(reason, ranks, snapshot)
        case reasons.NodeGaveUp():
            return node.gave_up(reason)
        case reasons.NodeLeft():
            return node.left(reason)
        case reasons.AllNodesLost():
            return node.all_lost(reason)
        case reasons.Stall():
            return stall.stall(reason, snapshot)
        case reasons.Straggler():
            return straggler.straggler(reason, ranks, snapshot)
        case reasons.WrongCall():
            return silent_faults.wrong_call(reason, snapshot)
        case reasons.Divergence():
            return silent_faults.divergence(reason, ranks, snapshot)
        case reasons.NotFinite():
            return silent_faults.not_finite(reason, ranks, snapshot)
        case reasons.Slowdown():
            return silent_faults.slowdown(reason, ranks, snapshot)


def _wait_text(countdown: Countdown, snapshot: Snapshot) -> str:
    reason, ranks = countdown.reason, countdown.ranks
    match reason:
        case reasons.Awaited():
            return hang.awaited(reason, ranks, countdown.waited_s, snapshot)
        case reasons.Deadlock():
            return deadlock.suspected(ranks, countdown.waited_s)
        case reasons.StuckInTeardown():
            return teardown.stuck_so_far(reason, ranks, snapshot)
        case reasons.SilentAfterTraining():
            return teardown.silent_so_far(reason, ranks, snapshot)
        case reasons.CollectiveStuck():
            return network.stuck_so_far(reason)
        case reasons.NodeLost():
            return node.lost_so_far(reason, ranks, snapshot)
        case reasons.Stall():
            return stall.stall_so_far(reason, snapshot)
        case reasons.Standstill():
            return stall.standstill_so_far(reason, snapshot)


def _time_left_text(left: TimeLeft) -> str:
    earliest, latest = (seconds_text(max(seconds, 0)) for seconds in (left.earliest_s, left.latest_s))
    if earliest == latest:
        return f"acting in {earliest}"
    condition = _CONDITIONS[left.condition].format("the collective" if left.rank is None else f"rank {left.rank}")
    return f"acting in {earliest} if {condition}" + (f", otherwise in {latest}" if left.latest_s < math.inf else "")
