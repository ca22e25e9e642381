"""The words for a job that stands still, with no rank to blame."""

from __future__ import annotations

from nccl_supervisor.proto.text import plain, ranks_text, seconds_text
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description

_HINT = "Look at what all ranks depend on, such as storage. "
_RAISE_IT = "If it is only slow, raise --stall-timeout."
_SET_IT = "To end such an attempt, set --stall-timeout."
_STANDSTILL_HINT = "Compare the ranks' lines and last collectives. If this wait is meant, raise --busy-timeout."


def stall(reason: reasons.Stall, snapshot: Snapshot) -> Description:
    lines = phrases.state_lines(snapshot, [view.rank for view in snapshot.alive])
    return Description(_all_idle(reason), lines, _HINT + (_SET_IT if reason.timeout_s is None else _RAISE_IT))


def stall_so_far(reason: reasons.Stall, snapshot: Snapshot) -> str:
    text = f"{_all_idle(reason)}; {phrases.state_lines(snapshot, [view.rank for view in snapshot.alive])[0]}"
    return text + ("; --stall-timeout is not set" if reason.timeout_s is None else "")


def standstill(reason: reasons.Standstill, snapshot: Snapshot) -> Description:
    return Description(_nothing_moves(reason), _places(reason, snapshot), _STANDSTILL_HINT)


def standstill_so_far(reason: reasons.Standstill, snapshot: Snapshot) -> str:
    return f"{_nothing_moves(reason)}; {_places(reason, snapshot)[0]}"


def _all_idle(reason: reasons.Stall) -> str:
    return f"every rank has been idle for {seconds_text(reason.idle_s)}, and none waits for another"


def _nothing_moves(reason: reasons.Standstill) -> str:
    waited = f"{phrases.verb(reason.waiters, 'has', 'have')} waited {seconds_text(reason.waited_s)}"
    return f"{ranks_text(reason.waiters)} {waited} while no rank moved, and the evidence does not say for whom"


def _places(reason: reasons.Standstill, snapshot: Snapshot) -> list[str]:
    lines = []
    for some, site in phrases.by_site(snapshot, reason.waiters)[: phrases.MAX_SIDES]:
        call = snapshot.ranks[some[0]].call
        inside = f" in {plain(call.name)}" if call else ""
        lines.append(f"{ranks_text(some)} {phrases.verb(some, 'waits', 'wait')}{inside}{site}")
    if unheard := reason.unheard:
        lines.append(f"{ranks_text(unheard)} did not say where {phrases.verb(unheard, 'it is', 'they are')}")
    return lines
