"""`node`: a node is lost and the other ranks need it. A lost stream alone is no fault: training may be fine."""

from __future__ import annotations

import math

from nccl_supervisor.proto.text import plain, ranks_text, seconds_text
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis import phrases
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Waits

_HINT = "Check that machine and its network. With a spare node or --nnodes=MIN:MAX, the job can go on without it."


def find(snapshot: Snapshot, waits: Waits, limits: Limits) -> Finding | None:
    alive = snapshot.alive
    lost = {view.rank: view for view in alive if view.lost}
    if not lost:
        return None
    needing = [wait for wait in waits.all if wait.awaited & lost.keys() and (wait.exact or wait.awaited <= lost.keys())]
    the_rest_is_done = len(lost) == len(alive) < len(snapshot.ranks)
    if the_rest_is_done:
        waited_s, details = math.inf, ["the other ranks have finished, and we cannot tell whether these did"]
    elif needing:
        waiters = (snapshot.ranks[rank] for wait in needing for rank in wait.waiters)
        waited_s = max(min(view.look.parked_s, view.timed_s) for view in waiters if view.look)
        details = phrases.waiter_lines(snapshot, needing[0], name_it=True)
    else:
        return None
    needed_s = {rank: min(view.lost_s or 0.0, view.timed_s, waited_s) for rank, view in lost.items()}
    if overdue := [lost[rank] for rank, age_s in needed_s.items() if age_s >= limits.node_timeout_s]:
        summary = _silence(overdue)
        ranks = [view.rank for view in overdue]
        return Verdict(Incident.NODE, ranks, summary, details, _HINT, hardware_like=True, in_teardown=the_rest_is_done)
    longest_s = max(needed_s.values())
    return Countdown(frozenset(lost), _silence(list(lost.values())), longest_s, limits.node_timeout_s - longest_s)


def after_error(snapshot: Snapshot) -> Verdict | None:
    """Ranks have failed in a collective, and a node has gone quiet."""
    lost = [view for view in snapshot.alive if view.lost]
    victims = [view.rank for view in snapshot.ranks.values() if view.is_victim and not view.lost]
    if not lost or not victims:
        return None
    details = [
        f"{ranks_text(some)} failed in a collective{site}" for some, site in phrases.by_site(snapshot, victims)[:2]
    ]
    ranks = [view.rank for view in lost]
    return Verdict(Incident.NODE, ranks, _silence(lost), details, _HINT, proved=False, hardware_like=True)


def _silence(lost: list[RankView]) -> str:
    names = sorted({view.node for view in lost})
    shown = plain(", ".join(names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
    since = seconds_text(min(view.lost_s or 0.0 for view in lost))
    return f"lost {shown}, with {ranks_text(view.rank for view in lost)}, {since} ago"
