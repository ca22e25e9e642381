"""`crash`: a rank died or raised by itself. Ranks that failed because of it are victims."""

from __future__ import annotations

import re
import signal

from nccl_supervisor.proto.v1.observation_pb2 import Error
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.reasons import Crashed
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict

# Gloo aborts an innocent rank when a peer sends too much. The rest may be a scheduler stopping the whole job,
# in which case our own copy of the signal is on its way.
_MAY_BE_SOMEONE_ELSES = {signal.SIGABRT, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_HARDWARE_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT, signal.SIGKILL}
_HARDWARE_ERRORS = re.compile(r"CUDA error: (?!out of memory|device-side assert)|ncclUnhandledCudaError|CUDA driver")


def has_crashed(view: RankView) -> bool:
    return (view.error is not None or view.status != 0 or view.has_vanished) and not _is_only_victim(view)


def is_certain(view: RankView) -> bool:
    """No peer's fault could have ended the rank in this way."""
    if view.error:
        return view.error.origin == Error.OWN and not view.error.failed_again
    return view.status < 0 and -view.status not in _MAY_BE_SOMEONE_ELSES


def find(snapshot: Snapshot, *, certain: bool) -> Verdict | None:
    crashed = [view for view in snapshot.ranks.values() if has_crashed(view)]
    suspects = [view for view in crashed if is_certain(view) or not certain]
    if not suspects:
        return None
    first = min(suspects, key=lambda view: (view.ended_at or 0.0, view.rank))
    # One bug may hit several ranks at once. Bare exit statuses are alike in cause and in victim.
    alike = [view for view in suspects if _how(view) == _how(first) and (view.error or view.status < 0)]
    ranks = sorted({first.rank, *(view.rank for view in alike)})
    victims = [view.rank for view in snapshot.ranks.values() if view.is_victim and view.rank not in ranks]
    also = next((view.rank for view in crashed if view.rank not in ranks), None)
    return Verdict(
        Incident.CRASH,
        ranks,
        Crashed(first.rank, victims, also),
        hardware_like=_is_hardware_like(first),
        proved=is_certain(first) or (first.status > 0 and not _may_have_earlier_cause(snapshot, first)),
    )


def _is_only_victim(view: RankView) -> bool:
    own_error = view.error is not None and view.error.origin == Error.OWN
    return view.is_victim and not own_error and not is_certain(view)


def _may_have_earlier_cause(snapshot: Snapshot, first: RankView) -> bool:
    """A rank whose script ended earlier has yet to exit, and its status may be the real cause."""
    earlier = (view for view in snapshot.alive if view.ended_at is not None and view.ended_at < (first.ended_at or 0))
    return any(view.look and not view.look.ending.HasField("status") for view in earlier)


def _is_hardware_like(view: RankView) -> bool:
    if view.error:
        return _HARDWARE_ERRORS.search(view.error.message) is not None
    return -view.status in _HARDWARE_SIGNALS and not view.seen.exit.out_of_memory


def _how(view: RankView) -> object:
    error = view.error
    return (error.type, error.site.file, error.site.line) if error else view.status
