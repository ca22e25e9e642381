"""All that one node remembers of its job. Only `step` changes it."""

from __future__ import annotations

import enum
import math
from dataclasses import dataclass, field

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.report_pb2 import Report


class Stage(enum.IntEnum):
    """An attempt only moves forward, so an order that comes twice, or late, is dropped."""

    RUNNING = 1
    FENCING = 2
    ENDING = 3
    READY = 4


@dataclass
class NodeState:
    """Who the node is, where it stands in its attempt, and what it keeps for the next supervisor."""

    hello: pb.Hello  # With the last Start, and the plan that ends that attempt.
    connected_at: float  # When a supervisor last answered, or else when we began to wait for one.
    serial: int = 0  # Of the last observations.
    attempt: int | None = None
    stage: Stage = Stage.READY
    fenced: bool = False  # The workers of this attempt have been told to run no more user code.
    answer: pb.AgentMessage | None = None  # Fenced or Ready, which is repeated on each new stream.
    look_id: int = 0  # Of the last look that is complete.
    leaving: pb.Leaving | None = None
    left_at: float = math.inf
    stop_passed_on: bool = False  # An operator's, to another launcher.
    job_state: pb.StateCopy | None = None
    job_state_at: float = 0.0  # When it came.
    past: Report | None = None  # The incidents and attempts of the last report.
    host_node: str = ""  # Whose launcher hosts the supervisor, if one does.
    supervisor_cannot_keep: bool = False  # It is of a release without kept state.
    supervisor_cannot_move: bool = False  # It is of a release in which kept state stays on its node.
    to_repeat: dict[str, pb.AgentMessage] = field(default_factory=dict)  # On each new stream: the last of some kinds.
    needed_at: float = -math.inf  # When the workers last trained, or a stage was last under way.
    held_until: float = -math.inf
    paused_at: float = -math.inf  # When a rank was last seen paused.
    said_offline: bool = False

    def greeting(self, now: float) -> pb.Hello:
        greeting = pb.Hello(report=self.past, state=self.job_state, keeps_state=True)
        if self.job_state:
            greeting.state.age_s += now - self.job_state_at
        greeting.MergeFrom(self.hello)
        return greeting
