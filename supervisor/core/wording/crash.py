"""The words for a rank that died or raised."""

from __future__ import annotations

import signal
from collections.abc import Sequence

from nccl_supervisor.proto.text import collective_text, plain, ranks_text, signal_text, site_text
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description

_MAX_MESSAGES = 3
_CUDA_OOM_HINT = "CUDA ran out of memory. Lower the batch size, or shard or checkpoint more of the model."
_HOST_OOM_HINT = "Give the job more memory, or use fewer DataLoader workers."
_KILLED_HINT = "Something outside the job sent SIGKILL. We found no evidence that memory ran out."
_NATIVE_HINT = "Native code crashed. The line shown is the Python call that led into it."


def crashed(reason: reasons.Crashed, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    first, details = snapshot.ranks[reason.first], []
    ranks, *others = _by_message(ranks, first, snapshot)
    if site := first.site:
        how = "raised it" if first.error else "died" if first.status <= 0 else "called exit"
        details.append(f"{ranks_text(ranks)} {how} at {site_text(site)}")
    for side in others[:_MAX_MESSAGES]:
        details.append(f"{ranks_text(side)} {_what_happened(snapshot.ranks[side[0]], side)} (at the same line)")
    if rest := [rank for side in others[_MAX_MESSAGES:] for rank in side]:
        details.append(f"{ranks_text(rest)} raised the same type there too, with other words")
    if not first.error and (last := first.last_collective):
        details.append(f"its last collective was {collective_text(last)}")
    if reason.victims:
        details.append(f"{ranks_text(reason.victims)} then failed in a collective")
    if reason.also is not None:
        details.append(f"rank {reason.also} also {_what_happened(snapshot.ranks[reason.also], [reason.also])}")
    return Description(f"{phrases.who(snapshot, ranks)} {_what_happened(first, ranks)}", details, _hint(first))


def unexplained() -> Description:
    return Description("a rank has failed, and the evidence does not say why")


def _by_message(ranks: Sequence[int], first: RankView, snapshot: Snapshot) -> list[list[int]]:
    """The ranks with each message, beginning with that of the first to fail."""
    sides: dict[str, list[int]] = {first.error.message if first.error else "": []}
    for rank in ranks:
        error = snapshot.ranks[rank].error
        sides.setdefault(error.message if error else "", []).append(rank)
    return list(sides.values())


def _what_happened(view: RankView, ranks: Sequence[int]) -> str:
    status, was = view.status, phrases.verb(ranks, "was", "were")
    if view.error:
        return f"raised {phrases.error_text(view.error)}"
    if view.has_vanished:
        return "lost its Python process without a word, while its wrapper lives on"
    if view.seen.exit.out_of_memory:
        return f"ran out of memory and {was} killed ({plain(view.seen.exit.out_of_memory)})"
    return f"{was} killed by {signal_text(-status)}" if status < 0 else f"exited with status {status}"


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
