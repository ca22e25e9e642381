"""`node`: a node is lost and the other ranks need it. A lost stream alone is no fault: training may be fine."""

from __future__ import annotations

import math

from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.reasons import NodeLost, NodeLostAndPeersFailed
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.diagnosis.time_left import exactly
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Waits


def find(snapshot: Snapshot, waits: Waits, limits: Limits) -> Finding | None:
    alive = snapshot.alive
    lost = {view.rank: view for view in alive if view.lost}
    if not lost:
        return None
    needing = [wait for wait in waits.all if wait.awaited & lost.keys() and (wait.exact or wait.awaited <= lost.keys())]
    the_rest_is_done = len(lost) == len(alive) < len(snapshot.ranks)
    if the_rest_is_done:
        reason, waited_s, counted_s = NodeLost(None), max(view.lost_s or 0.0 for view in alive), math.inf
    elif needing:
        reason = NodeLost(needing[0])
        waited_s, counted_s = snapshot.longest_wait(rank for wait in needing for rank in wait.waiters)
    else:
        return None
    needed_s = {rank: view.counted_s(min(view.lost_s or 0.0, counted_s)) for rank, view in lost.items()}
    if overdue := [rank for rank, age_s in needed_s.items() if age_s >= limits.node_timeout_s]:
        return Verdict(Incident.NODE, overdue, reason, hardware_like=True, in_teardown=the_rest_is_done)
    time_left = exactly(limits.node_timeout_s - max(needed_s.values()))
    return Countdown(frozenset(lost), list(lost), reason, waited_s, time_left)


def after_error(snapshot: Snapshot) -> Verdict | None:
    """Ranks have failed in a collective, and a node has gone quiet."""
    lost = [view.rank for view in snapshot.alive if view.lost]
    victims = [view.rank for view in snapshot.ranks.values() if view.is_victim and not view.lost]
    if not lost or not victims:
        return None
    return Verdict(Incident.NODE, lost, NodeLostAndPeersFailed(victims), proved=False, hardware_like=True)
