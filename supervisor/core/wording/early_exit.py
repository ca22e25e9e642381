"""The words for a rank that left while others still needed it."""

from __future__ import annotations

from collections.abc import Sequence

from nccl_supervisor.proto.text import ranks_text, signal_text
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description

_HINT = "Every rank must issue the same collectives. Look for uneven data, or an early stop that only some ranks take."
_UNKNOWN_HINT = "A signal or os._exit ended it. Only its launcher has the status: see that log."


def left_early(reason: reasons.LeftEarly, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    wait, first = reason.wait, snapshot.ranks[ranks[0]]
    # Without last words we cannot know whether it had issued the collective.
    need = f"and {phrases.missed(wait)}" if first.placed else f"while it was needed for {phrases.what(wait)}"
    summary = f"{phrases.who(snapshot, ranks)} {_how(first)} {need}"
    return Description(summary, _details(wait, ranks, snapshot), _hint(first))


def left_on_signal(reason: reasons.LeftOnSignal, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    name, first = signal_text(reason.signal), snapshot.ranks[ranks[0]]
    how = f"from a signal handler, on {name}" if reason.in_handler else f"after a signal handler had caught {name}"
    return Description(
        f"{phrases.who(snapshot, ranks)} left with status 0 {how}",
        [f"rank {first.rank} left{phrases.at(first)}"] if first.site else [],
        f"Status 0 tells a scheduler that the work is done. If it is not, exit with {128 + reason.signal} instead.",
    )


def left_and_peers_failed(reason: reasons.LeftAndPeersFailed, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    first = snapshot.ranks[ranks[0]]
    summary = f"{phrases.who(snapshot, ranks)} {_how(first)}, and {ranks_text(reason.victims)} lost a connection"
    details = [f"{ranks_text(some)} failed{site}" for some, site in phrases.by_site(snapshot, reason.victims)[:2]]
    return Description(summary, details, _hint(first))


def raised_and_left(reason: reasons.RaisedAndLeft, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    error = snapshot.ranks[ranks[0]].handling
    assert error is not None
    summary = f"{phrases.who(snapshot, ranks)} raised {phrases.error_text(error)}, and gave up its group"
    return Description(summary, phrases.handling_lines(snapshot, ranks) + _details(reason.wait, reason.left, snapshot))


def _details(wait: Wait, left: Sequence[int], snapshot: Snapshot) -> list[str]:
    first, details = snapshot.ranks[left[0]], phrases.waiter_lines(snapshot, wait)
    if first.site:
        verb = "left" if first.script_ended else phrases.verb(left, "is", "are")
        details.append(f"{ranks_text(left)} {verb}{phrases.at(first)}")
    return details


def _how(view: RankView) -> str:
    if view.seen.exit.status_unknown:
        return "ended with an unknown status"
    if view.exited:
        return "exited with status 0"
    return "came to the end of its script" if view.script_ended else "destroyed its group"


def _hint(view: RankView) -> str:
    return _UNKNOWN_HINT if view.seen.exit.status_unknown and not view.script_ended else _HINT
