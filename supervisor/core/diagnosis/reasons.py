"""The facts behind each verdict and countdown. A number here is a rank of the snapshot that they were found in."""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from nccl_supervisor.proto.v1.checks_pb2 import GpuClock, Recalled
from nccl_supervisor.proto.v1.observation_pb2 import Collective, Group
from nccl_supervisor.supervisor.core.diagnosis.waits import Wait


@dataclass(frozen=True)
class Crashed:
    """A rank died or raised, and no other rank's fault explains it."""

    first: int
    victims: Sequence[int]  # They then failed in a collective.
    also: int | None  # A rank that crashed in another way.


@dataclass(frozen=True)
class LeftEarly:
    """Ranks left, or destroyed their group, while others wait for them."""

    wait: Wait


@dataclass(frozen=True)
class LeftOnSignal:
    """The signal after which ranks have ended with status 0, and whether the first did so inside its handler."""

    signal: int
    in_handler: bool


@dataclass(frozen=True)
class LeftAndPeersFailed:
    """Ranks left, and others then lost a connection in a call that names no peer."""

    victims: Sequence[int]


@dataclass(frozen=True)
class RaisedAndLeft:
    """A rank gave up its group while it handled an exception."""

    wait: Wait
    left: Sequence[int]  # That rank, then the others that have left.


@dataclass(frozen=True)
class Side:
    """Ranks that issued the same collective."""

    entry: Collective | None  # None for ranks that Gloo aborted, which leave no record.
    ranks: Sequence[int]


@dataclass(frozen=True)
class Mismatch:
    """Members of a group issued different collectives under one sequence number."""

    group: Group
    members: frozenset[int]
    seq: int
    sides: Sequence[Side]  # The largest first.
    aborted_by_gloo: Sequence[int]  # They were sent more than their tensors hold.
    in_ddp_forward: bool  # The second side issued its collective from a forward pass through DDP.


@dataclass(frozen=True)
class Transfer:
    """What one rank of an all-to-all sends to another, and what that one expects, in elements."""

    sender: int
    receiver: int
    sent: int
    expected: int | None  # None if Gloo aborted the receiver, which then leaves no record.


@dataclass(frozen=True)
class UnequalSplits:
    """Members of a group disagree on how much goes from one to another in an all-to-all."""

    group: Group
    members: frozenset[int]
    entry: Collective  # As one of the senders recorded it.
    transfers: Sequence[Transfer]  # The first is the one that the verdict names.
    sender_known: bool  # If not, they all go to one aborted rank, and any of them may be the wrong one.
    returned: bool = False  # The ranks have gone on. Then the entry's site, if it has one, is the sender's.


@dataclass(frozen=True)
class UnequalMembers:
    """Ranks made one group with different lists of members."""

    name: str
    sides: Sequence[tuple[frozenset[int], Sequence[int]]]  # Each list with the ranks that gave it, the largest first.


@dataclass(frozen=True)
class SetUpRefused:
    """Ranks dialled a peer while they set up a group, and nothing listened at its address."""

    first: int
    victims: Sequence[int]
    again: bool  # They had had a default group before.


@dataclass(frozen=True)
class Standstill:
    """Ranks wait and none moves, and no rule can say for whom."""

    waiters: Sequence[int]
    waited_s: float
    unheard: Sequence[int]  # Ranks that did not say where they are.


@dataclass(frozen=True)
class Deadlock:
    """Ranks wait for each other in a cycle."""

    sides: Sequence[tuple[Wait, Sequence[int]]]  # Each wait with its ranks of the cycle, the largest first.
    tie: bool  # No side is the largest.


@dataclass(frozen=True)
class Hang:
    """Ranks did not come to a wait in time."""

    wait: Wait
    first: int  # The lowest of those that this wait is for.
    other_waits: Sequence[Wait]  # Of ranks that are not at fault.


@dataclass(frozen=True)
class Awaited:
    """Ranks have not come to a wait yet."""

    wait: Wait
    first: int  # The one whose time runs out first.
    working: int | None = None  # An awaited rank that works, and for whose work an idle one may be waiting.


@dataclass(frozen=True)
class HeldUpFromOutside:
    """Awaited ranks poll, cannot write their output, or are in a wait with a long limit. Each may end by itself."""

    wait: Wait
    first: int
    left_s: float  # Until we act.


class TeardownStage(enum.Enum):
    """Where ranks are stuck after training."""

    BEFORE_DESTROY = enum.auto()  # Others wait for them in destroy_process_group.
    IN_DESTROY = enum.auto()
    IN_SHUTDOWN = enum.auto()


@dataclass(frozen=True)
class StuckInTeardown:
    """Training is over, and ranks do not get through the teardown."""

    stage: TeardownStage
    waited_s: float
    destroying: Sequence[int]  # The ranks in destroy_process_group.


@dataclass(frozen=True)
class SilentAfterTraining:
    """Ranks hold the GIL and do nothing, and the others are done."""

    idle_s: float


@dataclass(frozen=True)
class CollectiveStuck:
    """Every member has started a collective, and it does not end."""

    wait: Wait
    waited_s: float
    link_may_retry: bool  # InfiniBand's retries have not run out.
    inits_again: bool = False  # It is an init after a destroy, in which ranks may go by each other's old addresses.


@dataclass(frozen=True)
class CollectiveFailed:
    """Ranks failed in a collective, and no rank crashed, left or stayed away."""

    first: int
    victims: Sequence[int]
    wait: Wait | None  # That of the first, if known.


@dataclass(frozen=True)
class NodeLost:
    """A node cannot be reached, and the job needs it."""

    wait: Wait | None  # None if the other ranks have finished.


@dataclass(frozen=True)
class NodeLostAndPeersFailed:
    """A node cannot be reached, and ranks on other nodes have failed in a collective."""

    victims: Sequence[int]


@dataclass(frozen=True)
class NodeGaveUp:
    """A node ended its workers by itself while no supervisor answered."""

    node: str
    why: str  # As its agent reported it.


@dataclass(frozen=True)
class NodeLeft:
    """A node says that it takes no further part."""

    node: str
    signal: int  # The one that it was sent, or 0.
    why: str  # As its agent reported it, if it was sent no signal.


@dataclass(frozen=True)
class AllNodesLost:
    """No node of the attempt can be reached."""

    lost_s: float


@dataclass(frozen=True)
class Stall:
    """Every rank is idle or blocked, and none waits for another."""

    idle_s: float
    timeout_s: float | None  # The job's --stall-timeout.


@dataclass(frozen=True)
class Straggler:
    """The time that one rank and the others spent in collectives, of the last `span_s` seconds."""

    span_s: float
    own_s: float
    others_s: float  # The median.


@dataclass(frozen=True)
class WrongCall:
    """Members of a group issued different collectives under one sequence number, and those returned."""

    group: Group
    members: frozenset[int]
    seq: int
    sides: Sequence[Sequence[int]]  # The largest first.
    recalled: Mapping[int, Recalled]  # By the first rank of a side, if it has answered.
    clean_snapshot: int  # The id of the newest that is known to be from before it, or 0.
    may_be_misnumbered: bool  # By CUDA graphs that we cannot see into.


@dataclass(frozen=True)
class Divergence:
    """Parameters that should be the same on several ranks are not."""

    clean_step: int | None  # At which they were.
    step: int
    sides: Sequence[Sequence[int]]  # The largest first.
    names: Sequence[str]  # Of those in which the first two sides differ. Empty if they have not answered.
    compared: int
    clean_snapshot: int

    @property
    def bad_step(self) -> int:
        return self.step

    @property
    def name(self) -> str:
        return self.names[0] if self.names else ""


@dataclass(frozen=True)
class NotFinite:
    """Weights or an optimizer's state are not finite, or a loss has not been for many steps."""

    clean_step: int | None
    step: int  # At which that was found.
    name: str  # Of the first such tensor, if there is one.
    holders: Sequence[int]  # The ranks that had one by then.
    loss_step: int | None  # In which a loss first was not.
    first_losses: Sequence[int]  # The ranks whose loss that was.

    @property
    def bad_step(self) -> int:
        return self.loss_step or self.step


@dataclass(frozen=True)
class Slowdown:
    """Steps take longer than they did."""

    usual_s: float
    slow_s: float
    step: int  # At which that showed.
    late: Sequence[int]
    share_before: float  # Of the time that a rank spends in collectives.
    share_since: float
    gpus: Mapping[int, Sequence[GpuClock]] = field(default_factory=dict)  # By rank.


@dataclass(frozen=True)
class Unexplained:
    """A rank has failed, and no rule fits."""


Reason = (
    Crashed
    | LeftEarly
    | LeftOnSignal
    | LeftAndPeersFailed
    | RaisedAndLeft
    | Mismatch
    | UnequalSplits
    | UnequalMembers
    | SetUpRefused
    | Standstill
    | HeldUpFromOutside
    | Deadlock
    | Hang
    | StuckInTeardown
    | SilentAfterTraining
    | CollectiveStuck
    | CollectiveFailed
    | NodeLost
    | NodeLostAndPeersFailed
    | NodeGaveUp
    | NodeLeft
    | AllNodesLost
    | Stall
    | Straggler
    | WrongCall
    | Divergence
    | NotFinite
    | Slowdown
    | Unexplained
)
CountdownReason = (
    Awaited | Deadlock | StuckInTeardown | SilentAfterTraining | CollectiveStuck | NodeLost | Stall | Standstill
)
