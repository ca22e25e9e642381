"""What a rule concludes: a verdict, or a reason to keep watching."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from nccl_supervisor.proto.v1.report_pb2 import Incident


@dataclass(frozen=True)
class Verdict:
    kind: Incident.Kind.ValueType
    ranks: Sequence[int]  # In order.
    summary: str
    details: Sequence[str] = ()
    hint: str = ""
    proved: bool = True  # False while words that are still to come could change it.
    hardware_like: bool = False  # Another machine might not have had this fault.
    in_teardown: bool = False  # Training was over, so there is nothing to start again.
    scripts_returned: bool = False  # And every script had ended well.


@dataclass(frozen=True)
class Countdown:
    """A wait that will become a verdict unless something moves."""

    key: Hashable  # The same for waits that the log need mention only once.
    text: str
    waited_s: float
    left_s: float


Finding = Verdict | Countdown
