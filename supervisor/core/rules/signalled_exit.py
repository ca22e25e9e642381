"""`exit`, of a job whose ranks have all ended with status 0: some were told to by a signal, so it may be unfinished."""

from __future__ import annotations

import signal

from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.reasons import LeftOnSignal
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict

_MAY_ONLY_ASK_FOR_A_SAVE = (signal.SIGUSR1, signal.SIGUSR2)


def find(snapshot: Snapshot) -> Verdict | None:
    views = [view for view in snapshot.ranks.values() if _has_left_for_it(view)]
    if not views:
        return None
    in_handler = _handler_of(views[0])
    reason = LeftOnSignal(in_handler or views[0].seen.exit.caught_signal, in_handler=bool(in_handler))
    return Verdict(Incident.EXIT, [view.rank for view in views], reason)


def may_be_unfinished(snapshot: Snapshot) -> bool:
    """Also after a signal that need not mean "leave". Kept steps are better resumed in vain than lost."""
    return any(view.seen.exit.caught_signal or _handler_of(view) for view in snapshot.ranks.values())


def _has_left_for_it(view: RankView) -> bool:
    caught = view.seen.exit.caught_signal
    if caught in _MAY_ONLY_ASK_FOR_A_SAVE and not _handler_of(view):
        return not (view.look and view.look.ending.HasField("status"))  # By os._exit, or a bare SystemExit.
    return bool(caught or _handler_of(view))


def _handler_of(view: RankView) -> int:
    return view.look.ending.in_handler_of if view.look else 0
