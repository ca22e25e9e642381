"""What the node's core asks of the runtime. Each of the first five replaces any of them that is still under way."""

from __future__ import annotations

from dataclasses import dataclass

from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.checks_pb2 import Question
from nccl_supervisor.proto.v1.keep_dir_pb2 import DiskOrder
from nccl_supervisor.proto.v1.keeping_pb2 import KeepOrder
from nccl_supervisor.proto.v1.node_record_pb2 import ReadLogRequest
from nccl_supervisor.proto.v1.pair_check_pb2 import PairOrder
from nccl_supervisor.proto.v1.report_pb2 import Report


@dataclass(frozen=True)
class StartWorkers:
    """Begin an attempt: start its workers, or take those that another launcher has started."""

    attempt: int
    start: pb.Start


@dataclass(frozen=True)
class FenceWorkers:
    """Stop user code in every worker, after any save under way. Answered by `Fenced`."""


@dataclass(frozen=True)
class EndWorkers:
    """Kill the workers. Answered by `BecameReady`, like the next two."""

    order: pb.Teardown


@dataclass(frozen=True)
class StopWorkers:
    """Let the workers end in their own time, and then kill what is left."""

    signal: int  # 0 if another launcher has signalled them.


@dataclass(frozen=True)
class GiveUp:
    """Fence and kill the workers, with no word from a supervisor."""

    reason: str
    abort: bool


@dataclass(frozen=True)
class SignalLauncher:
    """Pass an operator's stop to the launcher that this agent has started."""

    signal: int


@dataclass(frozen=True)
class LookAtRanks:
    """Answered by `Looked`."""

    request: pb.LookRequest


@dataclass(frozen=True)
class CheckPair:
    """Answered by `PairChecked`, unless it ends the check."""

    order: PairOrder


@dataclass(frozen=True)
class AskRas:
    """Answered by `RasAnswered`."""


@dataclass(frozen=True)
class AskRanks:
    """Their answers come with their observations."""

    question: Question


@dataclass(frozen=True)
class PassOnKeepOrder:
    """For every rank. What comes of it shows in their observations."""

    order: KeepOrder


@dataclass(frozen=True)
class UseDisk:
    """Answered by `DiskAnswered`."""

    order: DiskOrder


@dataclass(frozen=True)
class ForgetKeptState:
    """The node has no ranks, and no other node needs what it holds."""


@dataclass(frozen=True)
class ObserveRanks:
    """Answered at once by `Observed`, with every rank."""

    whole: bool = False  # With what has been sent before, such as last words.


@dataclass(frozen=True)
class GiveUpSaves:
    """Wait no longer for the saves under way."""


@dataclass(frozen=True)
class Send:
    """A message for the supervisor. It is dropped while there is no stream."""

    message: pb.AgentMessage


@dataclass(frozen=True)
class Show:
    """Text for the log."""

    notice: pb.Notice


@dataclass(frozen=True)
class ReadLog:
    """For `supervisor logs`."""

    request: ReadLogRequest


@dataclass(frozen=True)
class WriteReport:
    """For `--report`."""

    report: Report


@dataclass(frozen=True)
class Exit:
    """This node's part in the job is over."""

    status: int


Action = (
    StartWorkers
    | FenceWorkers
    | EndWorkers
    | StopWorkers
    | GiveUp
    | GiveUpSaves
    | SignalLauncher
    | LookAtRanks
    | CheckPair
    | AskRas
    | AskRanks
    | PassOnKeepOrder
    | UseDisk
    | ForgetKeptState
    | ObserveRanks
    | Send
    | Show
    | ReadLog
    | WriteReport
    | Exit
)


def say(text: str) -> Show:
    return Show(pb.Notice(text=text))
