"""What a rank's two buffers hold, across attempts. The simulator in the tests runs this too."""

from __future__ import annotations

from nccl_supervisor.ncclext.shared.keep_messages import Sealed, Take
from nccl_supervisor.proto.v1.keeping_pb2 import KeepOrder


class BufferPair:
    """A buffer stops counting as a snapshot before the worker hears that it may write there."""

    def __init__(self) -> None:
        self._sealed: dict[int, Sealed] = {}  # By buffer.
        self._awaited: Take | None = None

    @property
    def held(self) -> list[Sealed]:
        return sorted(self._sealed.values(), key=lambda sealed: sealed["id"])

    def find(self, snapshot_id: int) -> tuple[int, Sealed] | None:
        return next((pair for pair in self._sealed.items() if pair[1]["id"] == snapshot_id), None)

    def keep_only(self, snapshot_id: int) -> None:
        found = self.find(snapshot_id)
        self._sealed, self._awaited = dict([found] if found else []), None

    def adopt(self, sealed: Sealed) -> None:
        """It has come from other nodes, into the first buffer."""
        self._sealed, self._awaited = {0: sealed}, None

    def target(self, order: KeepOrder) -> int:
        """The buffer that this TAKE would write to."""
        spared = self.find(order.snapshot)
        return 1 - spared[0] if spared else 0

    def begin(self, order: KeepOrder) -> Take:
        self.keep_only(order.snapshot)
        self._awaited = {"id": order.id, "step": order.step, "buffer": self.target(order), "is_last": order.is_last}
        return self._awaited

    def seal(self, sealed: Sealed) -> bool:
        """After a later order, the worker may already be writing over an earlier one's snapshot."""
        if not self._awaited or self._awaited["id"] != sealed["id"]:
            return False
        self._sealed[self._awaited["buffer"]], self._awaited = sealed, None
        return True
