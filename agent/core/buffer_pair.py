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

    def begin(self, order: KeepOrder) -> Take:
        self.keep_only(order.snapshot)
        self._awaited = {"id": order.id, "step": order.step, "buffer": int(0 in self._sealed)}
        return self._awaited

    def seal(self, sealed: Sealed) -> None:
        """After a later order, the worker may already be writing over an earlier one's snapshot."""
        if self._awaited and self._awaited["id"] == sealed["id"]:
            self._sealed[self._awaited["buffer"]], self._awaited = sealed, None
