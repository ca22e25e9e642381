"""The words for a rank that is late at every step."""

from __future__ import annotations

from collections.abc import Sequence

from nccl_supervisor.proto.text import ranks_text, seconds_text
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description

_HINT = "Look for uneven batches, slow data, extra work such as logging, or a throttled GPU on that rank."


def straggler(reason: reasons.Straggler, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    own, others = reason.own_s / reason.span_s, reason.others_s / reason.span_s
    cost = f"costs about {max(others - own, 0):.0%} of the job's time"
    summary = f"{phrases.who(snapshot, ranks)} keeps the others waiting, step after step, and {cost}"
    shares = f"the others spent {others:.0%} in collectives, and {ranks_text(ranks)} {own:.0%}"
    return Description(summary, [f"of the last {seconds_text(reason.span_s)} {shares}"], _HINT)
