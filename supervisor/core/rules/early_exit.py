"""`exit`: a rank left without an error, or destroyed its group, while others still need it."""

from __future__ import annotations

from nccl_supervisor.proto.v1.observation_pb2 import Call
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.reasons import LeftAndPeersFailed, LeftEarly, RaisedAndLeft
from nccl_supervisor.supervisor.core.diagnosis.snapshot import DEFAULT_GROUP, RankView, Snapshot, is_p2p
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait, Waits

# A rank that left without last words may have done its part. Its peers get this long to finish the collective.
_UNKNOWN_PART_S = 1.9


def find(snapshot: Snapshot, waits: Waits) -> Verdict | None:
    for wait in waits.all:
        if not wait.exact or wait.ras:
            continue
        if ranks := [rank for rank in sorted(wait.awaited) if _has_left(snapshot, rank, wait)]:
            first = snapshot.ranks[ranks[0]]
            if _is_crashing(first):
                return Verdict(Incident.CRASH, [first.rank], RaisedAndLeft(wait, ranks))
            return Verdict(_kind(first), ranks, LeftEarly(wait))
    return None


def find_by_elimination(snapshot: Snapshot) -> Verdict | None:
    """Ranks have lost a connection in a call that names no peer, and nothing else explains it."""
    victims = [view.rank for view in snapshot.ranks.values() if view.is_victim and not view.timed_out]
    ranks = [view.rank for view in snapshot.ranks.values() if _is_gone(view) and not view.is_victim]
    if not victims or not ranks:
        return None
    return Verdict(_kind(snapshot.ranks[ranks[0]]), ranks, LeftAndPeersFailed(victims), proved=False)


def _kind(view: RankView) -> Incident.Kind.ValueType:
    return Incident.CRASH if view.seen.exit.status_unknown and not view.script_ended else Incident.EXIT


def _is_crashing(view: RankView) -> bool:
    """A rank that destroys its group in a `finally` block has not left: it is crashing, and has yet to say so."""
    return view.handling is not None and (not view.exited or bool(view.look and view.look.abandoned))


def _is_gone(view: RankView) -> bool:
    if view.exited:
        return view.seen.exit.status == 0
    # Our thread ends last of all, so no Python code is left to run.
    return view.script_ended and view.seen.silent and view.look is not None and not view.look.ending.status


def _has_left(snapshot: Snapshot, rank: int, wait: Wait) -> bool:
    view = snapshot.ranks[rank]
    if view.is_victim or view.error:
        return False
    if view.look and view.look.abandoned:
        return True
    if _is_gone(view):
        if view.placed:
            return view.exited or not (view.seen.wrapped and wait.is_setup)  # The wrapper may run another Python.
        waited_s, _ = snapshot.longest_wait(wait.waiters)
        alone = all(_is_gone(snapshot.ranks[each]) for each in wait.awaited)
        return alone and (snapshot.failed or waited_s >= _UNKNOWN_PART_S)
    if wait.group is None or view.exited or (view.script_ended and view.look and view.look.ending.status):
        return False
    own = view.groups.get((wait.group.backend, wait.group.name))
    if own is None or own.creation != wait.group.creation:
        return False
    if wait.collective and not is_p2p(wait.collective) and own.issued >= wait.collective.seq:
        return False  # Its GPU is behind, or the count is an earlier group's.
    call = view.call
    destroying = call is not None and call.kind == Call.DESTROY and call.group in (DEFAULT_GROUP, own.name)
    return own.destroyed or (destroying and not view.unfinished)
