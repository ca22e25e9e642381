"""Faults in the making of a group: a `mismatch` of its lists of members, and a peer that refuses the connection."""

from __future__ import annotations

from nccl_supervisor.proto.v1.observation_pb2 import Call
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.reasons import SetUpRefused, UnequalMembers
from nccl_supervisor.supervisor.core.diagnosis.snapshot import DEFAULT_GROUP, RankView, Snapshot, members
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait, Waits


def find_unequal_members(snapshot: Snapshot, waits: Waits, *, look_back: bool) -> Verdict | None:
    """Ranks are stuck or have failed in a group that one of its members knows with another list of members.

    Lists with no rank in common may share a name by right, as the parts of a split group do. With `look_back` the
    attempt is lost anyway, and they count too, if the group has never worked.
    """
    failed = [view.call for view in snapshot.with_look if view.call and view.error]
    being_made = {call.group for call in failed if call.kind == Call.NEW_GROUP}
    # A group that has been through a collective has the right members.
    names = {_group_name(wait) for wait in waits.all if wait.seq <= 1}.union(call.group for call in failed)
    for name, lists in sorted(_lists(snapshot, names - {"", DEFAULT_GROUP}).items()):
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
    own = [wait for wait in waits.all if _group_name(wait) == name]
    by_split = any(wait.call and wait.call.name == "split_group" for wait in own)
    stuck = any((wait.is_setup or wait.seq == 1) and not wait.awaited for wait in own)
    return name.isdigit() and not by_split and (stuck or name in being_made)


def _group_name(wait: Wait) -> str:
    return wait.group.name if wait.group else wait.call.group if wait.call else ""


def _lists(snapshot: Snapshot, names: set[str]) -> dict[str, dict[frozenset[int], list[int]]]:
    """By group, the ranks that gave each list. Names begin again after an init, so only the newest world counts."""
    placed = [view for view in snapshot.ranks.values() if view.placed] if names else []
    newest = max((view.creation(DEFAULT_GROUP) for view in placed), default=0)
    lists: dict[str, dict[frozenset[int], list[int]]] = {}
    for view in (view for view in placed if view.creation(DEFAULT_GROUP) == newest):
        given = {name: group.members for (_, name), group in view.groups.items() if not group.destroyed}
        if view.call and view.call.kind == Call.NEW_GROUP:
            given[view.call.group] = view.call.members
        for name in names.intersection(given):
            if among := members(given[name], len(snapshot.ranks)):
                lists.setdefault(name, {}).setdefault(among, []).append(view.rank)
    return lists
