"""`hang`, after the last collective: in `destroy_process_group` or in interpreter shutdown.

Training is over, so nothing is started again. And since a kill could only lose the end of somebody's work, a
rank that is working is left alone unless the user has set --busy-timeout.
"""

from __future__ import annotations

import math

from nccl_supervisor.proto.v1.observation_pb2 import Call, Heartbeat
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.reasons import SilentAfterTraining, StuckInTeardown, TeardownStage
from nccl_supervisor.supervisor.core.diagnosis.snapshot import DEFAULT_GROUP, RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.time_left import TimeLeft, exactly, idle_or_busy, last_of
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import SETTLED_S, Waits


def find(snapshot: Snapshot, waits: Waits, limits: Limits) -> Finding | None:
    if waits.all:
        return None
    if silent := _find_silent(snapshot, limits):
        return silent
    alive = snapshot.alive
    if not (ending := [view for view in alive if view.script_ended or _is_destroying(view)]):
        return None
    destroying = [view for view in ending if _is_destroying(view)]
    rest = [view for view in alive if not (view.script_ended or _is_destroying(view))]
    if any(view.seen.heartbeat.phase != Heartbeat.TRAINING for view in rest):
        return None  # User code after a destroy is not timed.
    if any(view.seen.python_gone or view.lost for view in alive):
        return None  # Nor is whatever a wrapper does next, or what we cannot see.
    if rest and not destroying:
        return None
    if any(view.status for view in alive):
        return None  # A script that asked to fail is a crash, shortly.
    if rest:
        culprits, stage = rest, TeardownStage.BEFORE_DESTROY
        waited_s = max(map(_in_teardown_s, destroying))
        counted_s = max(view.counted_s(_in_teardown_s(view)) for view in destroying)
    else:
        culprits, stage = ending, TeardownStage.IN_DESTROY if destroying else TeardownStage.IN_SHUTDOWN
        waited_s = min(map(_in_teardown_s, ending))
        counted_s = min(view.counted_s(_in_teardown_s(view)) for view in ending)
    left = last_of([_time_left(view, counted_s, limits, awaited=bool(rest)) for view in culprits])
    ranks, reason = [view.rank for view in culprits], StuckInTeardown(stage, waited_s, [v.rank for v in destroying])
    if left.seconds > 0:
        return Countdown((StuckInTeardown, ranks[0]), ranks, reason, waited_s, left)
    returned = all(_has_returned(view) for view in snapshot.ranks.values())
    return Verdict(Incident.HANG, ranks, reason, in_teardown=True, scripts_returned=returned)


def _find_silent(snapshot: Snapshot, limits: Limits) -> Finding | None:
    """Ranks that hold the GIL and do nothing, when the rest are done. Their phase is unknown, so they get long."""
    silent = [view for view in snapshot.alive if not view.script_ended]
    done = (view.exited or view.seen.heartbeat.phase > Heartbeat.TRAINING for view in snapshot.ranks.values())
    if not silent or not any(done) or not all(view.seen.silent and not view.seen.stopped for view in silent):
        return None
    if not (idle_s := min(view.idle_s or 0.0 for view in silent)):
        return None
    ranks, reason = [view.rank for view in silent], SilentAfterTraining(idle_s)
    if (left_s := limits.busy_s(0.0) - min(view.counted_s(idle_s) for view in silent)) > 0:
        return Countdown((SilentAfterTraining, ranks[0]), ranks, reason, idle_s, exactly(left_s))
    return Verdict(Incident.HANG, ranks, reason, in_teardown=True)


def _is_destroying(view: RankView) -> bool:
    call = view.call
    settled = view.look is not None and view.look.parked_s >= SETTLED_S
    return settled and call is not None and call.kind == Call.DESTROY and call.group in (DEFAULT_GROUP, "")


def _in_teardown_s(view: RankView) -> float:
    return view.seen.ended_s if view.script_ended or view.look is None else view.look.parked_s


def _time_left(view: RankView, counted_s: float, limits: Limits, *, awaited: bool) -> TimeLeft:
    timeout_s = max((group.timeout_s for group in view.groups.values()), default=0.0)
    busy_s = limits.busy_s(timeout_s)
    # With its groups open, a thread that outlives the script may be doing the training.
    may_train = view.look is not None and view.look.ending.threads_running and view.look.ending.left_groups_open
    idle_s = busy_s if may_train else limits.idle_s(timeout_s, None)
    return idle_or_busy(
        view.counted_s(counted_s),
        view.idle_s,
        view.rank,
        idle_limit_s=(limits.hang_timeout_s or busy_s) if awaited else idle_s,
        busy_limit_s=busy_s if limits.busy_timeout_s or _is_destroying(view) else math.inf,
    )


def _has_returned(view: RankView) -> bool:
    if view.exited:
        return view.seen.exit.status == 0
    if view.look is None or view.seen.wrapped:
        return False
    return view.look.ending.HasField("status") and view.look.ending.status == 0
