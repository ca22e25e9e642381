"""The words for ranks that wait for each other."""

from __future__ import annotations

from collections.abc import Sequence

from nccl_supervisor.proto.text import ranks_text, seconds_text
from nccl_supervisor.proto.v1.observation_pb2 import Call
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot, is_p2p
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description
from nccl_supervisor.supervisor.core.wording.set_up import NEW_GROUP_HINT

_GROUPS_HINT = "Ranks that share groups must enter their collectives in the same order."
_P2P_HINT = "One side must send while the other receives. Order the calls by rank, or use batch_isend_irecv."


def deadlock(reason: reasons.Deadlock, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    waits = [wait for wait, _ in reason.sides]
    if reason.tie or len(waits) > 2:
        summary = f"{phrases.who(snapshot, (rank for _, side in reason.sides for rank in side))} wait for each other"
    else:
        odd = f"{phrases.who(snapshot, ranks)} {phrases.verb(ranks, 'waits', 'wait')} in {phrases.what(waits[1])}"
        summary = f"{odd} for {ranks_text(reason.sides[0][1])}, which wait in {phrases.what(waits[0])}"
    shown = waits[: phrases.MAX_SIDES] if reason.tie else waits[: phrases.MAX_SIDES][::-1]
    details = [line for wait in shown for line in phrases.waiter_lines(snapshot, wait, name_it=True)]
    details += phrases.handling_lines(snapshot, ranks)
    p2p = all(is_p2p(wait.collective) if wait.collective else _is_exchange(wait.call) for wait in waits)
    new_group = any(wait.call and wait.call.kind == Call.NEW_GROUP for wait in waits)
    return Description(summary, details, NEW_GROUP_HINT if new_group else _P2P_HINT if p2p else _GROUPS_HINT)


def suspected(ranks: Sequence[int], waited_s: float) -> str:
    return f"{ranks_text(ranks)} seem to have waited {seconds_text(waited_s)} for each other"


def _is_exchange(call: Call | None) -> bool:
    return call is not None and call.kind in (Call.SEND, Call.RECV, Call.HANDLE, Call.STORE)
