"""What the runtime tells the node's core."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.checks_pb2 import RankChecks
from nccl_supervisor.proto.v1.keep_dir_pb2 import DiskAnswer
from nccl_supervisor.proto.v1.keeping_pb2 import NodeKeeping
from nccl_supervisor.proto.v1.node_record_pb2 import NodeRecord
from nccl_supervisor.proto.v1.observation_pb2 import RankObservation, RasAnswer
from nccl_supervisor.proto.v1.pair_check_pb2 import PairAnswer


@dataclass(frozen=True)
class Connected:
    """A new stream to the supervisor has opened."""


@dataclass(frozen=True)
class Received:
    """The supervisor has sent a message."""

    message: pb.SupervisorMessage


@dataclass(frozen=True)
class Resumed:
    """An earlier sidecar was in the middle of this attempt, and would have greeted like this."""

    attempt: int
    greeting: pb.Hello


@dataclass(frozen=True)
class Observed:
    """What some of the node's ranks are doing now."""

    ranks: Sequence[RankObservation]
    slowed_by_standbys: bool = False
    checks: Sequence[RankChecks] = ()


@dataclass(frozen=True)
class Looked:
    """The ranks have answered a look, or have had the time to."""

    look_id: int


@dataclass(frozen=True)
class Recorded:
    """What the node says of itself has changed."""

    record: NodeRecord


@dataclass(frozen=True)
class Answered:
    """A log file has been read for the supervisor."""

    message: pb.AgentMessage


@dataclass(frozen=True)
class PairChecked:
    """An order of the pair check has been carried out."""

    answer: PairAnswer


@dataclass(frozen=True)
class RasAnswered:
    """NCCL's RAS service has answered, or has had the time to."""

    answer: RasAnswer


@dataclass(frozen=True)
class KeptChanged:
    """What the node holds of the job's kept state, at a moment when the supervisor needs to know."""

    kept: NodeKeeping


@dataclass(frozen=True)
class DiskAnswered:
    """An order for --keep-dir has been carried out, or has failed."""

    answer: DiskAnswer


@dataclass(frozen=True)
class Fenced:
    """No worker runs user code any more."""


@dataclass(frozen=True)
class BecameReady:
    """The node runs no attempt. It happens again whenever another launcher's waiting workers change."""

    ready: pb.Ready


@dataclass(frozen=True)
class MustLeave:
    """The node was signalled, is unfit, or its launcher has ended."""

    leaving: pb.Leaving
    keeps_steps: bool = False  # Its ranks take snapshots, so a signal can wait for a last one.


@dataclass(frozen=True)
class Failed:
    """An action could not be carried out. The runtime is killing the workers."""

    reason: str


@dataclass(frozen=True)
class Link:
    """The state of the stream to the supervisor."""

    target: str
    connected: bool = False  # The supervisor has answered on this stream.
    refused: bool = False  # The last stream ended with the supervisor's considered answer.
    trouble: str = ""  # Why the last stream ended.


@dataclass(frozen=True)
class Tick:
    """Time has passed. It comes several times a second."""

    link: Link
    statuses: Sequence[int | None] = ()  # Of each rank. None while it runs.
    busy: bool = False  # A stage is under way, with a deadline of its own.


@dataclass(frozen=True)
class RankWait:
    """A rank that seems to wait for its peers."""

    rank: int
    waited_s: float  # 0 until it has been looked at.
    group_timeout_s: float


@dataclass(frozen=True)
class WaitsSeen:
    """It comes once a second while the node watches its workers alone."""

    waits: Sequence[RankWait]
    paused: bool = False  # Some rank is in a debugger, or inside expect_pause.


Event = (
    Connected
    | Received
    | Resumed
    | Observed
    | Looked
    | Recorded
    | Answered
    | PairChecked
    | RasAnswered
    | KeptChanged
    | DiskAnswered
    | Fenced
    | BecameReady
    | MustLeave
    | Failed
    | Tick
    | WaitsSeen
)
