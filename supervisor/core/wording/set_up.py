"""The words for a group that could not be made."""

from __future__ import annotations

from collections.abc import Sequence

from nccl_supervisor.proto.text import plain, ranges_text, ranks_text
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description

NEW_GROUP_HINT = "Every rank must call new_group for every group, with the same ranks and in the same order."
AGAIN_HINT = (
    "The store still holds the addresses of the group that was destroyed. "
    "Keep one group for the whole script, or give each init_process_group a PrefixStore of its own."
)
_ADDRESS_HINT = (
    "Nothing listens at the address that a peer gave. Check GLOO_SOCKET_IFNAME or NCCL_SOCKET_IFNAME and the "
    "firewall, and that the store is not left over from an earlier start."
)


def unequal_members(reason: reasons.UnequalMembers, snapshot: Snapshot) -> Description:
    (usual, most), (odd, few) = reason.sides[:2]
    summary = f"{phrases.who(snapshot, few)} made group {plain(reason.name[:12])} for ranks {ranges_text(odd)}"
    summary += f", where {ranks_text(most)} made it for ranks {ranges_text(usual)}"
    sides = [*reason.sides[1 : phrases.MAX_SIDES], reason.sides[0]]
    return Description(summary, [_side_line(snapshot, among, ranks) for among, ranks in sides], NEW_GROUP_HINT)


def refused(reason: reasons.SetUpRefused, snapshot: Snapshot) -> Description:
    first, ranks = snapshot.ranks[reason.first], reason.victims
    assert first.error is not None
    summary = (
        f"{phrases.who(snapshot, ranks)} {phrases.verb(ranks, 'was', 'were')} refused a connection while setting up"
    )
    summary += " a group again, after destroy_process_group" if reason.again else " a group"
    details = [f"{ranks_text(some)} failed{site}" for some, site in phrases.by_site(snapshot, ranks)[:2]]
    return Description(
        summary, [*details, phrases.error_text(first.error)], AGAIN_HINT if reason.again else _ADDRESS_HINT
    )


def _side_line(snapshot: Snapshot, among: frozenset[int], ranks: Sequence[int]) -> str:
    some, site = phrases.by_site(snapshot, ranks)[0]
    stands = f" and {phrases.verb(some, 'stands', 'stand')}{site}" if site else ""
    return f"{ranks_text(some)} listed ranks {ranges_text(among)}{stands}"
