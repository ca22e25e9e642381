"""Faults in the making of a group: a `mismatch` of its lists of members, and a peer that refuses the connection."""

from __future__ import annotations

from nccl_supervisor.proto.v1.observation_pb2 import Call
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.reasons import SetUpRefused, UnequalMembers
from nccl_supervisor.supervisor.core.diagnosis.snapshot import DEFAULT_GROUP, RankView, Snapshot, members
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Waits


def find_unequal_members(snapshot: Snapshot, waits: Waits, *, look_back: bool) -> Verdict | None:
    """Ranks are stuck or have failed in a group that one of its members knows with another list of members.

    Lists with no rank in common may share a name by right, as the parts of a split group do. With `look_back` the
    attempt is lost anyway, and they count too, if the group has never worked.
    """
    in_use = {wait.group.name if wait.group else wait.call.group if wait.call else "" for wait in waits.all}
    failed = [view.call for view in snapshot.ranks.values() if view.call and view.error]
    being_made = {call.group for call in failed if call.kind == Call.NEW_GROUP}
    for name in sorted(in_use.union(call.group for call in failed) - {"", DEFAULT_GROUP}):
        lists = _lists(snapshot, name)
        listed = [rank for among in lists for rank in among]
        overlap = len(listed) > len(set(listed))
        if len(lists) > 1 and (overlap or (look_back and _never_worked(waits, name, being_made))):
            sides = sorted(lists.items(), key=lambda side: (-len(side[1]), side[1]))
            lead = len(sides[0][1]) - len(sides[1][1])
            ranks = sorted(rank for _, side in (sides[1:] if lead and overlap else sides) for rank in side)
            # Members that have yet to arrive could still turn the minority into the majority.
            absent = set(listed).difference(*lists.values(), waits.of)
            proved = lead > len(absent) or all(snapshot.ranks[rank].exited for rank in absent)
            return Verdict(Incident.MISMATCH, ranks, UnequalMembers(name, sides), proved=proved)
    return None


def after_refusal(snapshot: Snapshot) -> Verdict | None:
    """In a second set-up that is the script's doing, since the store still has the addresses of the first."""
    refused = [view for view in snapshot.ranks.values() if _was_refused(view)]
    if not refused:
        return None
    first, ranks = min(refused, key=lambda view: (view.ended_at or 0.0, view.rank)), [view.rank for view in refused]
    again = inits_again(first) or first.creation(DEFAULT_GROUP) > 1
    reason = SetUpRefused(first.rank, ranks, again)
    return Verdict(Incident.CRASH if again else Incident.NETWORK, ranks if again else [], reason, proved=False)


def inits_again(view: RankView) -> bool:
    """It is in init_process_group, and has destroyed a default group before."""
    in_init = view.call is not None and view.call.kind == Call.INIT
    return in_init and view.creation(DEFAULT_GROUP) > 0 and not view.has_live_group(DEFAULT_GROUP)


def _was_refused(view: RankView) -> bool:
    if view.error is None or not view.is_victim or view.timed_out or "Connection refused" not in view.error.message:
        return False
    # NCCL connects in a group's first collective.
    connecting = any(group.backend == "nccl" and group.issued <= 1 for group in view.groups.values())
    return connecting or (view.call is not None and view.call.kind in (Call.INIT, Call.NEW_GROUP))


def _never_worked(waits: Waits, name: str, being_made: set[str]) -> bool:
    """And nobody is missing from it, which would be the plainer cause."""
    own = [wait for wait in waits.all if name in (wait.group and wait.group.name, wait.call and wait.call.group)]
    by_split = any(wait.call and wait.call.name == "split_group" for wait in own)
    stuck = any((wait.is_setup or wait.seq == 1) and not wait.awaited for wait in own)
    return name.isdigit() and not by_split and (stuck or name in being_made)


def _lists(snapshot: Snapshot, name: str) -> dict[frozenset[int], list[int]]:
    """The ranks that gave each list. Names begin again after a new init, so only the newest world counts."""
    placed = [view for view in snapshot.ranks.values() if view.placed]
    newest = max((view.creation(DEFAULT_GROUP) for view in placed), default=0)
    lists: dict[frozenset[int], list[int]] = {}
    for view in placed:
        given = [group.members for (_, each), group in view.groups.items() if each == name and not group.destroyed]
        if view.call and view.call.kind == Call.NEW_GROUP and view.call.group == name:
            given = [view.call.members]
        if given and given[0] and view.creation(DEFAULT_GROUP) == newest:
            lists.setdefault(members(given[0], len(snapshot.ranks)), []).append(view.rank)
    return lists
