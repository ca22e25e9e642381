"""What goes into the core, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass

from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import AgentMessage, ControlRequest, StateCopy, SupervisorMessage


class RefusedError(Exception):
    """An event that the job cannot take. It changes nothing, and ends the stream or call that brought it."""


@dataclass(frozen=True)
class Heard:
    """An agent has sent a message."""

    agent: str
    message: AgentMessage


@dataclass(frozen=True)
class Lost:
    """An agent's stream has ended."""

    agent: str


@dataclass(frozen=True)
class Ordered:
    """An operator has given a command."""

    request: ControlRequest


@dataclass(frozen=True)
class Tick:
    """Time has passed."""


@dataclass(frozen=True)
class LookWanted:
    """A user has asked where the ranks are."""

    deep: bool


@dataclass(frozen=True)
class Send:
    """A message for one agent."""

    agent: str
    message: SupervisorMessage


@dataclass(frozen=True)
class Save:
    """A job's entry in the history. No order waits for it to be written."""

    report: Report
    state: StateCopy | None = None  # While the job may go on.

    @property
    def id(self) -> str:
        return self.report.id


Event = Heard | Lost | Ordered | Tick | LookWanted
Action = Send | Save
