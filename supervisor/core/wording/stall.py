"""The words for a job whose ranks are all idle."""

from __future__ import annotations

from nccl_supervisor.proto.text import seconds_text
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description

_HINT = "Look at what all ranks depend on, such as storage. If it is only slow, raise --stall-timeout."


def stall(reason: reasons.Stall, snapshot: Snapshot) -> Description:
    return Description(all_idle(reason), phrases.state_lines(snapshot, [view.rank for view in snapshot.alive]), _HINT)


def all_idle(reason: reasons.Stall) -> str:
    return f"every rank has been idle for {seconds_text(reason.idle_s)}, and none waits for another"
