"""`hang`, after the last collective: in `destroy_process_group` or in interpreter shutdown.

Training is over, so nothing is started again. And since a kill could only lose the end of somebody's work, a
rank that is working is left alone unless the user has set --busy-timeout.
"""

from __future__ import annotations

import math

from nccl_supervisor.proto.text import seconds_text
from nccl_supervisor.proto.v1.observation_pb2 import Call, Heartbeat
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis import limits as timing
from nccl_supervisor.supervisor.core.diagnosis import phrases
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.snapshot import DEFAULT_GROUP, RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Countdown, Finding, Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import SETTLED_S, Waits
from nccl_supervisor.supervisor.core.rules import hang

_SHUTDOWN_HINT = "Look for a thread that is not a daemon, an atexit hook, or a group that was never destroyed."
_FROZEN_HINT = (
    "PyTorch can deadlock when a DDP model is freed after its Gloo group. Delete the model before the destroy."
)


def find(snapshot: Snapshot, waits: Waits, limits: Limits) -> Finding | None:
    alive = snapshot.alive
    if not waits.all and (frozen := _frozen(snapshot, limits)):
        return frozen
    destroying = [view for view in alive if _is_destroying(view)]
    ending = [view for view in alive if view.script_ended or _is_destroying(view)]
    rest = [view for view in alive if not (view.script_ended or _is_destroying(view))]
    if waits.all or not ending or any(view.seen.heartbeat.phase != Heartbeat.TRAINING for view in rest):
        return None  # User code after a destroy is not timed.
    if any(view.seen.python_gone or view.lost for view in alive):
        return None  # Nor is whatever a wrapper does next, or what we cannot see.
    if rest and not destroying:
        return None
    culprits = rest or ending
    waited_s = max(_in_teardown_s(view) for view in destroying) if rest else min(map(_in_teardown_s, ending))
    left_s = max(_time_left_s(view, waited_s, limits, awaited=bool(rest)) for view in culprits)
    ranks, first = [view.rank for view in culprits], culprits[0]
    if rest:
        summary = f"{phrases.who(snapshot, ranks)} never reached destroy_process_group"
    else:
        place = "destroy_process_group" if destroying else "interpreter shutdown"
        summary = f"{phrases.who(snapshot, ranks)} never came out of {place}"
    details = hang.state_lines(snapshot, ranks)
    if left_s > 0 or any(view.status for view in alive):  # A script that asked to fail is a crash, shortly.
        return Countdown(
            ("teardown", first.rank), f"teardown has taken {seconds_text(waited_s)}; {details[0]}", waited_s, left_s
        )
    returned = all(_has_returned(view) for view in snapshot.ranks.values())
    details.insert(0, f"training was over, and teardown has taken {seconds_text(waited_s)}")
    hint = "" if destroying else _SHUTDOWN_HINT
    return Verdict(Incident.HANG, ranks, summary, details, hint, in_teardown=True, scripts_returned=returned)


def _frozen(snapshot: Snapshot, limits: Limits) -> Finding | None:
    """Ranks that hold the GIL and do nothing, when the rest are done. They cannot say where, so they get long."""
    frozen = [view for view in snapshot.alive if not view.script_ended]
    done = (view.exited or view.seen.heartbeat.phase > Heartbeat.TRAINING for view in snapshot.ranks.values())
    if not frozen or not any(done) or not all(view.seen.silent and not view.seen.stopped for view in frozen):
        return None
    if not (idle_s := min(map(timing.idle_for_s, frozen))):
        return None
    ranks = [view.rank for view in frozen]
    details = hang.state_lines(snapshot, ranks)
    if (left_s := limits.busy_s(0.0) - idle_s) > 0:
        return Countdown(("frozen", ranks[0]), f"training is over, and {details[0]}", idle_s, left_s)
    summary = f"{phrases.who(snapshot, ranks)} froze after training, {seconds_text(idle_s)} ago"
    return Verdict(Incident.HANG, ranks, summary, details, _FROZEN_HINT, in_teardown=True)


def _is_destroying(view: RankView) -> bool:
    call = view.call
    settled = view.look is not None and view.look.parked_s >= SETTLED_S
    return settled and call is not None and call.kind == Call.DESTROY and call.group in (DEFAULT_GROUP, "")


def _in_teardown_s(view: RankView) -> float:
    age_s = view.seen.ended_s if view.script_ended or view.look is None else view.look.parked_s
    return min(age_s, view.timed_s)


def _time_left_s(view: RankView, waited_s: float, limits: Limits, *, awaited: bool) -> float:
    timeout_s = max((group.timeout_s for group in view.groups.values()), default=0.0)
    busy_s = limits.busy_s(timeout_s)
    # With its groups open, a thread that outlives the script may be doing the training.
    may_train = view.look is not None and view.look.ending.threads_running and view.look.ending.left_groups_open
    idle_s = busy_s if may_train else limits.idle_s(timeout_s, None)
    return timing.time_left_s(
        min(waited_s, view.timed_s),
        timing.idle_for_s(view),
        idle_limit_s=(limits.hang_timeout_s or busy_s) if awaited else idle_s,
        busy_limit_s=busy_s if limits.busy_timeout_s or _is_destroying(view) else math.inf,
    )


def _has_returned(view: RankView) -> bool:
    if view.exited:
        return view.seen.exit.status == 0
    if view.look is None or view.seen.wrapped:
        return False
    return view.look.ending.HasField("status") and view.look.ending.status == 0
