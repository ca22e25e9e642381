"""`crash`: a rank died or raised of its own accord. Ranks that failed because of it are victims."""

from __future__ import annotations

import re
import signal

from nccl_supervisor.proto.text import collective_text, ranks_text, signal_text, site_text
from nccl_supervisor.proto.v1.observation_pb2 import Error
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis import phrases
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict

# Gloo aborts an innocent rank when a peer sends too much. The rest may be a scheduler stopping the whole job,
# in which case our own copy of the signal is on its way.
_MAY_BE_SOMEONE_ELSES = {signal.SIGABRT, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}
_HARDWARE_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGABRT, signal.SIGKILL}
_HARDWARE_ERRORS = re.compile(r"CUDA error: (?!out of memory|device-side assert)|ncclUnhandledCudaError|CUDA driver")

_CUDA_OOM_HINT = "CUDA ran out of memory. Lower the batch size, or shard or checkpoint more of the model."
_HOST_OOM_HINT = "Give the job more memory, or use fewer DataLoader workers."
_KILLED_HINT = "Something outside the job sent SIGKILL. We found no evidence that memory ran out."
_NATIVE_HINT = "Native code crashed. The line shown is the Python call that led into it."


def has_crashed(view: RankView) -> bool:
    return (view.error is not None or view.status != 0 or _has_vanished(view)) and not _is_only_victim(view)


def is_beyond_doubt(view: RankView) -> bool:
    """No peer's fault could have ended the rank in this way."""
    if view.error:
        return view.error.origin == Error.OWN and not view.error.failed_again
    return view.status < 0 and -view.status not in _MAY_BE_SOMEONE_ELSES


def find(snapshot: Snapshot, *, beyond_doubt: bool) -> Verdict | None:
    crashed = [view for view in snapshot.ranks.values() if has_crashed(view)]
    suspects = [view for view in crashed if is_beyond_doubt(view) or not beyond_doubt]
    if not suspects:
        return None
    first = min(suspects, key=lambda view: (view.ended_at or 0.0, view.rank))
    # One bug may hit several ranks at once. Bare exit statuses are alike in cause and in victim.
    alike = [view for view in suspects if _how(view) == _how(first) and (view.error or view.status < 0)]
    ranks = sorted({first.rank, *(view.rank for view in alike)})
    details = [f"{ranks_text(ranks)} {_where(first)}"] if _where(first) else []
    if not first.error and (last := phrases.last_collective(first)):
        details.append(f"its last collective was {collective_text(last)}")
    victims = [view.rank for view in snapshot.ranks.values() if view.is_victim and view.rank not in ranks]
    if victims:
        details.append(f"{ranks_text(victims)} then failed in a collective")
    if others := [view for view in crashed if view.rank not in ranks]:
        details.append(f"rank {others[0].rank} also {_what_happened(others[0], [others[0].rank])}")
    return Verdict(
        Incident.CRASH,
        ranks,
        f"{phrases.who(snapshot, ranks)} {_what_happened(first, ranks)}",
        details,
        _hint(first),
        hardware_like=_is_hardware_like(first),
        proved=is_beyond_doubt(first) or (first.status > 0 and not _may_be_outrun(snapshot, first)),
    )


def _is_only_victim(view: RankView) -> bool:
    own_error = view.error is not None and view.error.origin == Error.OWN
    return view.is_victim and not own_error and not is_beyond_doubt(view)


def _has_vanished(view: RankView) -> bool:
    """A wrapper's Python has gone without last words. Its status is the wrapper's secret."""
    return view.seen.python_gone and not view.script_ended


def _may_be_outrun(snapshot: Snapshot, first: RankView) -> bool:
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


def _what_happened(view: RankView, ranks: list[int]) -> str:
    status, was = view.status, phrases.verb(ranks, "was", "were")
    if view.error:
        return f"raised {phrases.error_text(view.error)}"
    if _has_vanished(view):
        return "lost its Python process without a word, while its wrapper lives on"
    if view.seen.exit.out_of_memory:
        return f"ran out of memory and {was} killed ({view.seen.exit.out_of_memory})"
    return f"{was} killed by {signal_text(-status)}" if status < 0 else f"exited with status {status}"


def _where(view: RankView) -> str:
    if view.site is None:
        return ""
    how = "raised it" if view.error else "died" if view.status <= 0 else "called exit"
    return f"{how} at {site_text(view.site)}"


def _hint(view: RankView) -> str:
    status = view.status
    if view.error:
        out_of_memory = view.error.type == "OutOfMemoryError" or "CUDA error: out of memory" in view.error.message
        return _CUDA_OOM_HINT if out_of_memory else ""
    if view.seen.exit.out_of_memory:
        return _HOST_OOM_HINT
    if status == -signal.SIGKILL:
        return _KILLED_HINT
    return _NATIVE_HINT if status < 0 and view.site and not view.script_ended else ""
