"""What the rest of ncclext may ask of a backend."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from nccl_supervisor.ncclext.backends.entries import Unit, is_finished

if TYPE_CHECKING:
    from nccl_supervisor.ncclext.backends.recorder import Counters, FlightRecorder


@dataclass(frozen=True, eq=False)
class GroupInfo:
    """What does not change of one backend of a live group. Compared by identity: one object per creation."""

    backend: Backend
    name: str
    description: str
    members: list[int]  # By group rank.
    device: Any
    recorder_id: int | None  # The recorder's `pg_id`. Only the old NCCL backend tells.


@dataclass(frozen=True)
class GroupState:
    """One backend of a live group, as of one poll."""

    info: GroupInfo
    sequence_number: int  # Whether it counts sends and receives depends on the backend.
    timeout_s: float
    watchdog_error: str


class Backend:
    """One kind of backend, for all of a process's groups. `native` is torch's own object, which nothing here keeps."""

    kind: str  # As the supervisor knows it. Both of NCCL's are "nccl".
    recorder: FlightRecorder | None = None
    on_gpu = False  # A collective returns at once, and the script waits at its next sync with the GPU.
    can_abort = False
    error_handling = ""

    def serves(self, native: Any) -> bool:
        raise NotImplementedError

    def adopt(self, info: GroupInfo, group: Any, native: Any) -> None:
        """Called once for each new group."""

    def release(self, group: Any, native: Any) -> None:
        """Called on the main thread as the script ends. Torch may free a group when Python is no more."""

    def state(self, info: GroupInfo, native: Any) -> GroupState:
        raise NotImplementedError

    def abort_together(self, groups: list[Any]) -> None:
        """Torch aborts groups one after another, and the first may wait for ever for a kernel of the second."""
        raise NotImplementedError

    # The counters

    @property
    def fed_by_hooks(self) -> bool:
        """Its recorder then learns late of a collective's end, and also holds calls that the backend has refused."""
        return False

    @property
    def counters_stand_still(self) -> bool:
        """They cannot show a wait at all."""
        return False

    @property
    def records_every_call(self) -> bool:
        """A group whose sequence number has moved must have an entry."""
        return True

    def has_been_used(self, state: GroupState) -> bool:
        """Whether the group has surely had a call that belongs in the recorder."""
        return state.sequence_number >= 2  # A backend may count the first before it records it.

    def in_collective(self, counters: Counters) -> bool:
        return unfinished(counters) > 0

    def is_connecting(self, state: GroupState, counters: Counters) -> bool:
        """The group's first collective has been called, and has no entry yet."""
        return False

    # The entries

    def issued(self, state: GroupState, recorded: int) -> int:
        """The number of the group's last collective, given that of the last entry that was seen."""
        return recorded

    def accepted(self, state: GroupState, entries: Unit, *, live: bool) -> Unit:
        """One group's entries without the calls that the backend has refused, where it can tell."""
        return entries

    def since_last_refusal(self, info: GroupInfo, entries: Unit) -> tuple[int, Unit]:
        """How many refused calls have been seen to take a number, and the entries that surely follow just so many.

        Unlike `accepted`, it renumbers nothing, since ranks learn of a refusal at different times.
        """
        return 0, entries

    def units(self, info: GroupInfo | None, entries: Unit) -> list[Unit]:
        """Split one group's entries into units of work."""
        return [[entry] for entry in entries]

    def refresh(self, groups: dict[GroupInfo, list[Unit]]) -> None:
        """Bring these units up to date, in place, with whatever changes without moving a counter."""

    def progress(self, info: GroupInfo | None, unit: Unit) -> str:
        """The name of a `Collective.State`."""
        return "FINISHED" if is_finished(unit) else "RUNNING"

    def awaits_handle(self, unit: Unit) -> bool:
        """It stays unfinished until the script waits for it, whether or not it is done."""
        return False


def unfinished(counters: Counters, front: str = "last_enqueued_collective") -> int:
    return sum(max(int(group[front]) - int(group["last_completed_collective"]), 0) for group in counters.values())
