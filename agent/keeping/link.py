"""The agent's end of one rank's connection for kept state. It passes orders down and buffers along."""

from __future__ import annotations

import json
import math
import os
import struct
from collections.abc import Callable, Sequence

from nccl_supervisor.agent.keeping.memory import KeptMemory, NoRoomError
from nccl_supervisor.agent.runtime.clock import Clock
from nccl_supervisor.agent.workers.decoding import decode
from nccl_supervisor.agent.workers.listener import Connection
from nccl_supervisor.ncclext.shared import memfd
from nccl_supervisor.ncclext.shared.keep_messages import COUNTER_BYTES, KeepAnswer, KeepNews, Sealed, Wants
from nccl_supervisor.proto.v1.keeping_pb2 import KeepOrder, RankKeeping, Snapshot

_MAX_COUNT = 1 << 53  # The counter holds doubles.


class KeepLink:
    """What the worker has said, the last order, and the counter. It lasts for one rank's process tree."""

    def __init__(self, rank: int, memory: KeptMemory, clock: Clock, on_news: Callable[[], None]) -> None:
        self.is_used = False  # The script has called keep().
        self._rank = rank
        self._memory = memory
        self._room = memory.room(rank)
        self._clock = clock
        self._on_news = on_news
        self._is_member = False
        self._connection: Connection | None = None
        self._said = RankKeeping()
        self._wants: Wants | None = None
        self._order = KeepOrder()
        self._unsent: KeepOrder | None = None
        self._counter: int | None = None
        self._step, self._step_s, self._moved_at = 0, 0.0, clock.now()

    def admit(self) -> None:
        """The rank is one of the job's. Until then it gets no buffer."""
        self._is_member = True
        self._grant()

    def obey(self, order: KeepOrder) -> None:
        if order.id > self._order.id:
            self._order = self._unsent = order
            self._pass_on()

    def observation(self) -> RankKeeping | None:
        held = [Snapshot(id=sealed["id"], step=sealed["step"]) for sealed in self._room.pair.held]
        if not self.is_used and not held:
            return None
        self._read_counter()
        seen = RankKeeping(held=held, order=self._order.id, bytes=2 * self._room.size)
        seen.MergeFrom(self._said)
        if self._order.kind != KeepOrder.TAKE:
            seen.answered = self._order.id
        seen.step, seen.step_s, seen.since_commit_s = self._step, self._step_s, self._clock.now() - self._moved_at
        return seen

    async def serve(self, connection: Connection) -> None:
        if self._connection:
            return  # Another Python of this rank keeps its state already.
        try:
            self._greet(connection)
            while line := await connection.read_line():
                self._take(json.loads(line))
                self._on_news()
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            self._said.stage, self._said.trouble = RankKeeping.OFF, f"its agent met {error!r}"
            self._on_news()
        finally:
            self._read_counter()
            if self._counter is not None:
                os.close(self._counter)
            self._connection = self._counter = self._wants = None

    def _greet(self, connection: Connection) -> None:
        # A shell script may run one Python after another. The ranks agree on a snapshot only for the first.
        holds = bool(self._room.pair.held) and not self.is_used
        if self.is_used and self._order.kind in (KeepOrder.TAKE, KeepOrder.STOP):
            self._unsent = self._order
        self.is_used, self._connection, self._said = True, connection, RankKeeping(stage=RankKeeping.AGREEING)
        self._counter = memfd.create()
        os.ftruncate(self._counter, COUNTER_BYTES)
        self._send({"holds": holds}, [self._counter])
        self._pass_on()

    def _take(self, news: KeepNews) -> None:
        if "status" in news:
            self._said = decode(RankKeeping, news["status"])
        if "sealed" in news:
            self._room.pair.seal(_checked(news["sealed"]))
        if "unloadable" in news and self._is_member:
            self._room.pair.keep_only(0)
        if "wants" in news:
            self._wants = {"size": int(news["wants"]["size"]), "free": int(news["wants"]["free"])}
            self._grant()

    def _grant(self) -> None:
        if not self._is_member or not self._wants:
            return
        wants, self._wants = self._wants, None
        if self._order.kind == KeepOrder.STOP:
            return
        try:
            room = self._memory.make_room(self._rank, wants["size"], wants["free"])
            self._send({"room": room.size}, room.files)
        except (NoRoomError, OSError) as error:
            self._send({"no_room": str(error)})

    def _pass_on(self) -> None:
        """An order waits for the worker, whose start-up may take minutes."""
        order, pair = self._unsent, self._room.pair
        if order is None:
            return
        if order.kind == KeepOrder.STOP:
            self._room.free()
            self._send({"stop": True})
        elif order.kind == KeepOrder.TAKE:
            self._send({"take": pair.begin(order)})
        elif order.kind == KeepOrder.RESTORE:
            pair.keep_only(order.snapshot)
            self._send({"restore": order.snapshot})
        elif found := pair.find(order.snapshot):
            self._send({"check": found[1]}, [self._room.files[found[0]]])
        if self._connection:
            self._unsent = None

    def _send(self, answer: KeepAnswer, files: Sequence[int] = ()) -> None:
        if self._connection:
            self._connection.send(answer, files)

    def _read_counter(self) -> None:
        if self._counter is None:
            return
        step, step_s = struct.unpack("dd", os.pread(self._counter, COUNTER_BYTES, 0).ljust(COUNTER_BYTES, b"\0"))
        if 0 <= step < _MAX_COUNT and 0 <= step_s < math.inf:
            if step != self._step:
                self._moved_at = self._clock.now()
            self._step, self._step_s = int(step), step_s


def _checked(sealed: Sealed) -> Sealed:
    return Sealed(
        id=int(sealed["id"]), step=int(sealed["step"]), size=int(sealed["size"]), checksum=int(sealed["checksum"])
    )
