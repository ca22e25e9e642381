"""The words for a collective that no rank is missing from, and for what NCCL's RAS service says."""

from __future__ import annotations

from nccl_supervisor.proto.text import count_text, plain, ranks_text, seconds_text
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import RasUnavailable
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description
from nccl_supervisor.supervisor.core.wording.set_up import AGAIN_HINT

_HINT = "No rank is missing, so check the links, the firewall and NCCL_SOCKET_IFNAME. NCCL_DEBUG=INFO shows more."


def stuck(reason: reasons.CollectiveStuck, snapshot: Snapshot) -> Description:
    return Description(
        _not_ended(reason), phrases.waiter_lines(snapshot, reason.wait), AGAIN_HINT if reason.inits_again else _HINT
    )


def stuck_so_far(reason: reasons.CollectiveStuck) -> str:
    return _not_ended(reason) + ("; InfiniBand may still be retrying" if reason.link_may_retry else "")


def failed(reason: reasons.CollectiveFailed, snapshot: Snapshot) -> Description:
    first = snapshot.ranks[reason.first]
    what, how = (
        phrases.what(reason.wait) if reason.wait else "a collective",
        "timed out" if first.timed_out else "failed",
    )
    if first.error:
        said = phrases.error_text(first.error)
    else:
        said = f"PyTorch's watchdog: {plain(first.seen.heartbeat.watchdog_error)}"
    summary = f"{what} {how} on {ranks_text(reason.victims)}, and no rank is to blame"
    return Description(summary, [f"rank {first.rank} failed first{phrases.at(first)}", said], _HINT)


def ras_line(snapshot: Snapshot) -> str:
    answer = snapshot.ras.answer if snapshot.ras else None
    if answer is None:
        return "NCCL's RAS service did not answer in time"
    if answer.trouble:
        return _cannot_tell(answer.node, answer.trouble)
    if silent := [rank for rank in answer.unresponsive if rank in snapshot.ranks]:
        return f"{_service(answer.node)} gets no answer from {phrases.who(snapshot, silent)}"
    return f"{_service(answer.node)} gets an answer from all {count_text(len(snapshot.ranks), 'rank')}"


def ras_unavailable(notice: RasUnavailable) -> str:
    return f"{_cannot_tell(notice.node, notice.trouble)}. A late rank may go unnamed."


def _not_ended(reason: reasons.CollectiveStuck) -> str:
    what, age = phrases.what(reason.wait), seconds_text(reason.waited_s)
    what += " again, after destroy_process_group" if reason.inits_again else ""
    return f"every rank has started {what}, and it has not ended after {age}"


def _cannot_tell(node: str, trouble: str) -> str:
    return f"{_service(node)} cannot tell: {plain(trouble)}"


def _service(node: str) -> str:
    return f"NCCL's RAS service on {plain(node)}"
