"""`unknown`: ranks wait and none moves, and no other rule has a timeout running.

This rule comes last, and is what gives every such state a deadline. With no cause known, it is the long one.
"""

from __future__ import annotations

from nccl_supervisor.proto.v1.observation_pb2 import Call, Collective, Look
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis import graphs
from nccl_supervisor.supervisor.core.diagnosis.limits import OWN_LIMIT_FIRES_S, Limits
from nccl_supervisor.supervisor.core.diagnosis.reasons import Standstill
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.time_left import exactly
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import SETTLED_S, Waits


def find(snapshot: Snapshot, waits: Waits, limits: Limits) -> Finding | None:
    alive = snapshot.alive
    waiters = [view for view in alive if view.rank in waits.of or _waits_for_somebody(view)]
    if not waiters:
        return None
    heard = (view for view in alive if view.watched and not view.seen.silent and not view.lost)
    ranks = [view.rank for view in waiters]
    waited_s = min([snapshot.longest_wait(ranks)[0], *(view.seen.heartbeat.still_s for view in heard)])
    if waited_s < SETTLED_S:
        return None
    own_s = [view.limit_s + OWN_LIMIT_FIRES_S for view in waiters if view.limit_s]
    limit_s = max([*own_s, *(limits.busy_s(_timeout_s(view)) for view in waiters)])
    left_s = limit_s - min(view.counted_s(waited_s) for view in alive)
    reason = Standstill(ranks, waited_s, [view.rank for view in alive if not view.placed])
    if left_s > 0:
        return Countdown(Standstill, [], reason, waited_s, exactly(left_s))
    return Verdict(Incident.UNKNOWN, [], reason)


def _waits_for_somebody(view: RankView) -> bool:
    """Though we cannot say for whom, as when every rank waits for a key of the store."""
    look, call = view.look, view.call
    if look is None or look.parked_s < SETTLED_S or view.script_ended:
        return False
    if call:
        return call.kind != Call.DESTROY and not view.awaits_kept_state
    if graphs.syncs_after_replay(view):
        return True
    # Under blocking wait a collective may have ended long ago.
    return view.placed and look.blocked != Look.NO and any(each.state != Collective.UNKNOWN for each in view.unfinished)


def _timeout_s(view: RankView) -> float:
    groups = (group.timeout_s for group in view.groups.values() if not group.destroyed)
    return max([view.call.timeout_s if view.call else 0.0, *groups])
