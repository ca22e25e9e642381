"""The words for a rank that others wait for."""

from __future__ import annotations

from collections.abc import Sequence

from nccl_supervisor.proto.text import ranks_text, seconds_text
from nccl_supervisor.proto.v1.observation_pb2 import Call, Collective, Look
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.limits import ENDLESS_LIMIT_S
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description

_DATA_HINT = "A DataLoader worker is stuck. Check the dataset's storage, and give the DataLoader a timeout."
_GPU_HINT = "Earlier work on its GPU never ended. Look for an endless kernel, or check the device."
_BUSY_HINT = "If this work is meant to take so long, raise --busy-timeout and the group's timeout."
_IDLE_HINT = "If this wait is meant to take so long, raise --hang-timeout or use nccl_supervisor.expect_pause(seconds)."
_STOPPED_HINT = "Something sent it SIGSTOP or SIGTSTP, so it cannot say where it is."
_TIMED_OUT_HINT = "PyTorch's own timeout fired first. If the rank is only slow, give the group a longer one."
_OWN_LIMIT_HINT = "The timeout that the script gave to this wait ran out. If the rank is only slow, give a longer one."
_POLLING_HINT = "Check what it polls for, such as a stale lock or a file that nobody writes."
_LONG_LIMIT_HINT = (
    "Check what it waits for. If that is meant to take so long, raise --busy-timeout and the group's timeout."
)
_OUTPUT_HINT = (
    "Check what reads the job's output: a pager, a paused terminal or a log collector. Or write it to a file."
)


def hang(reason: reasons.Hang, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    wait, first = reason.wait, snapshot.ranks[reason.first]
    if wait.collective and any(entry.state == Collective.QUEUED for entry in first.unfinished):
        summary = f"the GPU of {phrases.who(snapshot, ranks)} never started {phrases.what(wait)}"
    else:
        summary = f"{phrases.who(snapshot, ranks)} {phrases.missed(wait)}"
    details = phrases.waiter_lines(snapshot, wait)
    details += [phrases.waiter_lines(snapshot, other, name_it=True)[0] for other in reason.other_waits[:3]]
    details += phrases.state_lines(snapshot, ranks)
    details += phrases.handling_lines(snapshot, ranks)
    return Description(summary, details, _hint(snapshot, wait, first))


def held_up(reason: reasons.HeldUpFromOutside, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    wait, first = reason.wait, snapshot.ranks[reason.first]
    look = first.look or Look()
    how = "blocked writing output" if look.blocked_output else "polling" if look.polls else "in a wait with a limit"
    summary = (
        f"{phrases.who(snapshot, ranks)} {phrases.verb(ranks, 'is', 'are')} {how}, which holds up {phrases.what(wait)}"
    )
    details = [*phrases.waiter_lines(snapshot, wait), *phrases.state_lines(snapshot, ranks)]
    details.append(f"this may end by itself, so it gets the busy timeout: acting in {seconds_text(reason.left_s)}")
    return Description(summary, details, _hint(snapshot, wait, first))


def awaited(reason: reasons.Awaited, ranks: Sequence[int], waited_s: float, snapshot: Snapshot) -> str:
    waiters = reason.wait.waiters
    text = f"{ranks_text(waiters)} {phrases.verb(waiters, 'has', 'have')} waited {seconds_text(waited_s)}"
    text += f" for {ranks_text(ranks)} in {phrases.what(reason.wait)}"
    text += f"; {phrases.state_lines(snapshot, [reason.first])[0]}"
    if reason.working is not None and reason.working != reason.first and snapshot.ranks[reason.first].idle_s:
        text += f", while {phrases.state_lines(snapshot, [reason.working])[0]}"
    return text


def _hint(snapshot: Snapshot, wait: Wait, view: RankView) -> str:
    if view.seen.stopped:
        return _STOPPED_HINT
    if view.look and view.look.blocked_output:
        return _OUTPUT_HINT
    if view.look and view.look.polls and view.idle_s:
        return _POLLING_HINT
    if view.look and view.look.doing == Look.LOADING_DATA:
        return _DATA_HINT
    if view.has_gpu_work:
        return _GPU_HINT
    if snapshot.failed and wait.call and wait.call.kind == Call.COLLECTIVE and wait.call.timeout_s:
        return _OWN_LIMIT_HINT
    if snapshot.failed:
        return _TIMED_OUT_HINT
    if view.idle_s and snapshot.longest_wait(wait.waiters)[0] < (view.limit_s or 0.0) < ENDLESS_LIMIT_S:
        return _LONG_LIMIT_HINT
    return _IDLE_HINT if view.idle_s else _BUSY_HINT
