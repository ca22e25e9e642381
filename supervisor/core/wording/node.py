"""The words for a node that is lost, leaves or acts alone."""

from __future__ import annotations

from collections.abc import Sequence

from nccl_supervisor.proto.text import plain, ranks_text, seconds_text, signal_text
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description

_HINT = "Check that machine and its network. With a spare node or --nnodes=MIN:MAX, the job can go on without it."


def lost(reason: reasons.NodeLost, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    if reason.wait:
        details = phrases.waiter_lines(snapshot, reason.wait, name_it=True)
    else:
        details = ["the other ranks have finished, and we cannot tell whether these did"]
    return Description(_lost_since(ranks, snapshot), details, _HINT)


def lost_so_far(reason: reasons.NodeLost, ranks: Sequence[int], snapshot: Snapshot) -> str:
    described = lost(reason, ranks, snapshot)
    return f"{described.summary}; {described.details[0]}"


def lost_and_peers_failed(
    reason: reasons.NodeLostAndPeersFailed, ranks: Sequence[int], snapshot: Snapshot
) -> Description:
    sites = phrases.by_site(snapshot, reason.victims)[:2]
    details = [f"{ranks_text(some)} failed in a collective{site}" for some, site in sites]
    return Description(_lost_since(ranks, snapshot), details, _HINT)


def gave_up(reason: reasons.NodeGaveUp) -> Description:
    return Description(f"{plain(reason.node)} ended its workers while no supervisor answered: {plain(reason.why)}")


def left(reason: reasons.NodeLeft) -> Description:
    why = f"was sent {signal_text(reason.signal)}" if reason.signal else f"cannot go on: {plain(reason.why)}"
    return Description(f"{plain(reason.node)} {why}")


def all_lost(reason: reasons.AllNodesLost) -> Description:
    return Description(f"lost every node of the attempt {seconds_text(reason.lost_s)} ago")


def _lost_since(ranks: Sequence[int], snapshot: Snapshot) -> str:
    views = [snapshot.ranks[rank] for rank in ranks]
    names = sorted({view.node for view in views})
    shown = plain(", ".join(names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    return f"lost {shown}, with {ranks_text(ranks)}, {seconds_text(min(view.lost_s or 0.0 for view in views))} ago"
