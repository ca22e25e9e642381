"""What a rule concludes: a verdict, or a countdown to one. Both are values, which `core/wording` puts into words."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.reasons import CountdownReason, Reason
from nccl_supervisor.supervisor.core.diagnosis.time_left import TimeLeft


@dataclass(frozen=True)
class Verdict:
    """What went wrong, which ranks are at fault, and the facts that show it."""

    kind: Incident.Kind.ValueType
    ranks: Sequence[int]  # In order.
    reason: Reason
    proved: bool = True  # False while messages that are still to come could change it.
    hardware_like: bool = False  # Another machine might not have had this fault.
    in_teardown: bool = False  # Training was over, so there is nothing to start again.
    scripts_returned: bool = False  # And every script had ended well.
    ras_checked: bool = False  # NCCL's RAS service was asked which ranks answer. The snapshot has its reply.
    ends_job_as: Incident.Result.ValueType = Incident.NO_RESULT  # Set if no restart is to follow, whatever is left.


@dataclass(frozen=True)
class Countdown:
    """A wait that will become a verdict unless something moves: who is awaited, for how long, and the time left."""

    key: Hashable  # The same for waits that the log need mention only once.
    ranks: Sequence[int]  # Those that the job is waiting for, in order.
    reason: CountdownReason
    waited_s: float  # The true age of the wait, with any time in which no timeout ran.
    time_left: TimeLeft
    torch_left_s: float = math.inf  # Until PyTorch's own timeout fails a rank that waits.
    noted: Verdict | None = None  # To report now, while the wait goes on.

    @property
    def left_s(self) -> float:
        """Until a timeout of ours runs out, on the evidence so far. Infinite while none runs."""
        return self.time_left.seconds


@dataclass(frozen=True)
class RasUnavailable:
    """NCCL's RAS service cannot answer, so a late rank of a group that we cannot read may go unnamed."""

    node: str
    trouble: str  # As the agent reported it.


Finding = Verdict | Countdown
Notice = Countdown | RasUnavailable  # Worth a line in the log.
