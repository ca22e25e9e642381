"""The words for the faults that make no noise."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from nccl_supervisor.proto.text import count_text, plain, ranks_text, site_text, tensors_text
from nccl_supervisor.proto.v1.checks_pb2 import GpuClock
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description

_RETURNED = "it returned without an error, so whatever has been computed from it may be wrong"
_MISNUMBERED = "this is no proof: the script has CUDA graphs, and before Python 3.12 we cannot count their collectives"
_CALL_HINT = "Every rank must give a collective the same size, dtype, root and operator."
_DRIFT_HINT = "Look for a forward pass that bypasses DDP, or an optimizer step or an edit that only some ranks make."
_ONE_TENSOR_HINT = "Look for an edit of that tensor that only some ranks make. If there is none, test that machine."
_GIVE_LOSS_HINT = "To learn the exact step and the rank, call `kept.commit(loss=loss)` with each rank's own loss."
_BATCH_HINT = "Look at that rank's batch in that step. If the step goes well when it is repeated, test that machine."
_ALL_RANKS_HINT = "Look at the learning rate and the gradients. If you all-reduce the loss, commit the rank's own."
_SLOW_HINT = "Look for slow data, another process, or a throttled GPU on that node."
# By NVML's bit. That for an idle GPU is left out.
_THROTTLE_REASONS = {
    0x2: "a clock setting",
    0x4: "its power cap",
    0x8: "a hardware slowdown",
    0x10: "sync boost",
    0x20: "heat (software)",
    0x40: "heat (hardware)",
    0x80: "the power brake",
    0x100: "a display's clock setting",
}


def wrong_call(reason: reasons.WrongCall, snapshot: Snapshot) -> Description:
    usual, odd = reason.sides[:2]
    recalled = reason.recalled
    is_known = usual[0] in recalled and odd[0] in recalled
    arguments = {each.arguments for each in recalled.values()}

    def called(side: Sequence[int]) -> str:
        own = recalled[side[0]]
        given = f" with {plain(own.arguments)}" if len(arguments) > 1 and all(arguments) else ""
        tensors = f" on {tensors_text(own.collective)}" if own.collective.op != "barrier" else ""
        return f"{plain(own.collective.op)}{tensors}{given}"

    place = f"as #{reason.seq} of {phrases.group_name(reason.group, reason.members)}"
    if is_known:
        summary = f"called {called(odd)} {place}, where {ranks_text(usual)} called {called(usual)}"
    else:
        summary = f"called another collective than {ranks_text(usual)} {place}, or gave it other arguments"
    sides = (side for side in [*reason.sides[1:], usual] if side[0] in recalled)
    sites = ((side[0], recalled[side[0]].collective.site) for side in sides)
    details = [f"rank {rank} called it at {site_text(site)}" for rank, site in sites if site.file]
    details.append(_MISNUMBERED if reason.may_be_misnumbered else _RETURNED)
    return Description(f"{phrases.who(snapshot, odd)} {summary}", details, _CALL_HINT)


def divergence(reason: reasons.Divergence, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    usual, names = reason.sides[0], reason.names
    others = "each other" if usual[0] in ranks else f"those of {ranks_text(usual)}"
    summary = f"the parameters of {phrases.who(snapshot, ranks)} began to differ from {others}"
    summary += f" {_when(reason.clean_step, reason.step)}"
    if not names:
        return Description(summary, [], _DRIFT_HINT)
    details = [f"{len(names):,} of {count_text(reason.compared, 'parameter')} had come to differ by then"]
    hint = _ONE_TENSOR_HINT if len(names) == 1 < reason.compared else _DRIFT_HINT
    return Description(f"{summary}; the first is {plain(names[0])}", details, hint)


def not_finite(reason: reasons.NotFinite, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    def whose(some: Sequence[int]) -> str:
        return "every rank" if 1 < len(some) == len(snapshot.ranks) else phrases.who(snapshot, some)

    name = plain(reason.name)
    if reason.loss_step is None:
        summary = f"{name} became NaN or infinite on {whose(reason.holders)} {_when(reason.clean_step, reason.step)}"
        return Description(summary, [], _ONE_TENSOR_HINT if len(snapshot.ranks) > len(ranks) > 0 else _GIVE_LOSS_HINT)
    summary = f"the loss of {whose(reason.first_losses)} became NaN or infinite in step {reason.loss_step:,}"
    hint = _BATCH_HINT if len(reason.first_losses) < len(snapshot.ranks) else _ALL_RANKS_HINT
    if not name:
        return Description(f"{summary}, and still was in step {reason.step:,}", [], hint)
    details = [f"that is the first such tensor on {whose(reason.holders)}"]
    return Description(f"{summary}, and so had {name} by step {reason.step:,}", details, hint)


def slowdown(reason: reasons.Slowdown, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    who = phrases.who(snapshot, ranks)
    cause = f"the others wait for {who}" if reason.late else f"the GPU of {who} is throttled"
    details = list(_gpu_lines(reason, ranks[: phrases.MAX_SIDES]))
    return Description(f"{_slower(reason)}, and {cause}", [*details, _waits(reason)], _SLOW_HINT)


def slower_everywhere(reason: reasons.Slowdown) -> str:
    """No incident, since a job may have been meant to do more in each step."""
    return f"{_slower(reason)}. No rank is later than the others and no GPU reports a fault; {_waits(reason)}."


def _when(clean_step: int | None, bad_step: int) -> str:
    if clean_step is None:
        return f"by step {bad_step:,}, the first that was checked"
    return f"in step {bad_step:,}" if bad_step == clean_step + 1 else f"between steps {clean_step:,} and {bad_step:,}"


def _slower(reason: reasons.Slowdown) -> str:
    times = f"{reason.slow_s:.3g} s instead of {reason.usual_s:.3g} s"
    return f"steps have taken {reason.slow_s / reason.usual_s - 1:.0%} longer since step {reason.step:,} ({times})"


def _waits(reason: reasons.Slowdown) -> str:
    before = f"where they spent {reason.share_before:.0%} before"
    return f"ranks spend up to {reason.share_since:.0%} of their time in collectives, {before}"


def _gpu_lines(reason: reasons.Slowdown, ranks: Sequence[int]) -> Iterator[str]:
    for rank in ranks:
        for gpu in reason.gpus.get(rank, ()):
            yield f"NVML cannot tell of rank {rank}'s GPU: {plain(gpu.trouble)}" if gpu.trouble else _clock(rank, gpu)


def _clock(rank: int, gpu: GpuClock) -> str:
    causes = " and ".join(words for bit, words in _THROTTLE_REASONS.items() if gpu.throttle_reasons & bit)
    throttling = f"is throttled by {causes}" if causes else "is not throttled"
    return f"GPU {gpu.index} of rank {rank} runs at {gpu.mhz:,} of {gpu.most_mhz:,} MHz, and {throttling}"
