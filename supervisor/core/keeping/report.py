"""Turns what is known of keeping into the part of a report that users read."""

from __future__ import annotations

from nccl_supervisor.proto.v1.job_state_pb2 import KeptPast
from nccl_supervisor.proto.v1.keeping_pb2 import Keeping, Resumption
from nccl_supervisor.supervisor.core.keeping import pace
from nccl_supervisor.supervisor.core.keeping.coordinator import Coordinator
from nccl_supervisor.supervisor.core.wording import keeping as words

# A job counts as standing still once it has committed nothing for so many of its steps, and so long.
_STILL_AFTER_STEPS = 3
_STILL_AFTER_S = 3.0
_ALL_COMMIT_WITHIN_S = 30.0


def describe(attempt: Coordinator, past: KeptPast, now: float) -> Keeping | None:
    if not attempt.is_in_use:
        return None
    ranks = attempt.ranks.values()
    step_s, cost_s, every = pace.step_s(ranks), pace.cost_s(ranks), attempt.pace.every_steps
    still_s = min(rank.since_commit_s for rank in ranks)
    moving = step_s > 0 and still_s < max(_STILL_AFTER_STEPS * step_s, _STILL_AFTER_S)
    return Keeping(
        step=max(attempt.step, attempt.kept.step if attempt.kept else 0),
        steps_per_s=1 / step_s if moving else 0.0,
        kept_step=attempt.kept.step if attempt.kept else None,
        every_steps=every,
        cost_s=cost_s,
        cost_share=cost_s / (every * step_s) if every and step_s else 0.0,
        bytes=sum(rank.bytes for rank in ranks),
        trouble=trouble(attempt, now),
        resumption=resumption(attempt, past),
    )


def trouble(attempt: Coordinator, now: float) -> str:
    ranks = attempt.ranks
    if troubled := [number for number, rank in ranks.items() if rank.trouble]:
        return words.of_rank(min(troubled), ranks[min(troubled)].trouble)
    if attempt.counts_differ:
        first_steps = {number: rank.first_step for number, rank in ranks.items() if rank.HasField("first_step")}
        return words.counts_differ(first_steps)
    # A pipeline's last stage, say, commits later than its first. But not by many steps.
    trains = any(rank.step > rank.first_step + _STILL_AFTER_STEPS for rank in ranks.values())
    if trains and now - attempt.awaited_since >= _ALL_COMMIT_WITHIN_S:
        everyone = range(attempt.world_size)
        if silent := [number for number in everyone if number not in ranks or not ranks[number].HasField("first_step")]:
            return words.never_commit(silent)
    return ""


def resumption(attempt: Coordinator, past: KeptPast) -> Resumption | None:
    """None until the script has said where it stands, and in a first attempt that has restored nothing."""
    first = next((rank for rank in attempt.ranks.values() if rank.HasField("first_step")), None)
    if first is None or not attempt.agreed or not (past.HasField("reached_step") or first.restored):
        return None
    lost, from_memory = max(past.reached_step - first.first_step, 0), first.restored and not first.from_keep_dir
    candidate = attempt.agreement.candidate
    return Resumption(
        step=first.first_step,
        from_memory=from_memory,
        from_keep_dir=first.from_keep_dir,
        reason="" if from_memory or not past.HasField("reached_step") else attempt.agreement.why_not_memory,
        moved=candidate.moved if candidate else "",
        resized=first.resized,
        lost_steps=lost,
        repeated_s=lost * past.step_s,
    )
