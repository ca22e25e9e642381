"""The agent's end of one rank's connection for kept state. It passes orders down and buffers along."""

from __future__ import annotations

import asyncio
import json
import math
import os
import struct
from collections.abc import Callable, Sequence
from pathlib import Path

from nccl_supervisor.agent.keeping.files import Extent
from nccl_supervisor.agent.keeping.memory import KeptMemory, NoRoomError, part_of, snapshot_of
from nccl_supervisor.agent.runtime.clock import Clock
from nccl_supervisor.agent.workers.decoding import decode
from nccl_supervisor.agent.workers.listener import Connection
from nccl_supervisor.ncclext.shared import keep_messages, memfd
from nccl_supervisor.ncclext.shared.keep_messages import (
    COUNTER_BYTES,
    Elsewhere,
    KeepAnswer,
    KeepNews,
    ReplicaSum,
    Sealed,
    Wants,
)
from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.transport import MAX_NAME
from nccl_supervisor.proto.v1.keeping_pb2 import Holding, KeepOrder, Peer, RankKeeping

_MAX_COUNT = 1 << 53  # The counter holds doubles.
_MENTION_DISK_AFTER_S = 10.0
_SLOW_DISK = "its buffer is still being written to --keep-dir, which is slow"


class KeepLink:
    """What the worker has said, the last order, and the counter. It lasts for one rank's process tree."""

    def __init__(self, rank: int, memory: KeptMemory, clock: Clock, on_news: Callable[[], None]) -> None:
        self.is_used = False  # The script has called keep().
        self.expects_state: Callable[[], bool] = lambda: False
        self.folder: Path | None = None  # The --keep-dir.
        self.give_copy: Callable[[Peer, Holding, Extent], asyncio.Task[bool]] | None = None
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
        self._ordered_at = 0.0
        self._unsent: KeepOrder | None = None
        self._has_decision = False  # It has had its RESTORE, and the worker may have acted on that.
        self._is_unloadable = False
        self._copying: asyncio.Task[bool] | None = None  # Until we have seen its result.
        self._copy_failed_at_step: int | None = None
        self._counter: int | None = None
        self._step, self._step_s, self._moved_at = 0, 0.0, clock.now()

    def admit(self) -> None:
        """The rank is one of the job's. Until then it gets no buffer."""
        self._is_member = True
        self._grant()

    def obey(self, order: KeepOrder) -> None:
        if order.id > self._order.id and not (self._has_decision and order.kind == KeepOrder.CHECK):
            self._order, self._unsent, self._ordered_at = order, order, self._clock.now()
            self._has_decision |= order.kind == KeepOrder.RESTORE
            self.pass_on()

    def remind(self) -> None:
        if self._said.stage == RankKeeping.AGREEING:
            self._send({"wait": True})

    def let_go_on(self) -> None:
        """The worker has been signalled, and may want to act on that."""
        if self._order.is_last:
            self._send({"go_on": True})

    def observation(self) -> RankKeeping | None:
        held = list(map(snapshot_of, self._room.pair.held))
        if not self.is_used and not held:
            return None
        self._read_counter()
        seen = RankKeeping(held=held, order=self._order.id, bytes=2 * self._room.size)
        seen.MergeFrom(self._said)
        if self._order.kind != KeepOrder.TAKE:
            seen.answered = self._order.id
        elif self._unsent and self._connection and self._clock.now() - self._ordered_at >= _MENTION_DISK_AFTER_S:
            seen.trouble = _SLOW_DISK
        if not seen.restored and seen.checked != self._order.snapshot:
            seen.checked = 0  # A new supervisor must not take that for a promise which still holds.
        seen.copying, seen.unloadable = self._is_copy_open(), self._is_unloadable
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
        holds = (bool(self._room.pair.held) or self.expects_state()) and not self.is_used
        if self.is_used and self._order.kind in (KeepOrder.TAKE, KeepOrder.STOP):
            self._unsent = self._order
        self.is_used, self._connection, self._said = True, connection, RankKeeping(stage=RankKeeping.AGREEING)
        self._counter = memfd.create()
        os.ftruncate(self._counter, COUNTER_BYTES)
        self._send({"holds": holds}, [self._counter])
        self.pass_on()

    def _take(self, news: KeepNews) -> None:
        if "status" in news:
            self._said = decode(RankKeeping, news["status"])
        if "sealed" in news and self._room.pair.seal(sealed := _checked(news["sealed"])):
            self._copy_private_part(sealed)
        if "unloadable" in news and self._is_member:
            self._is_unloadable = True
            self._room.pair.keep_only(0)
        if "wants" in news:
            self._wants = {"size": int(news["wants"]["size"]), "free": int(news["wants"]["free"])}
            self._grant()

    def _copy_private_part(self, sealed: Sealed) -> None:
        private = [*self._room.extents(sealed["id"]).values()][-1:]
        if self.give_copy and self._order.HasField("neighbour") and private:
            holding = Holding(rank=self._rank, snapshot=snapshot_of(sealed))
            self._copying = self.give_copy(self._order.neighbour, holding, private[0])
            self._copying.add_done_callback(self._end_copy)

    def _end_copy(self, copying: asyncio.Task[bool]) -> None:
        if copying is self._copying:
            self._read_counter()
            has_failed = not copying.cancelled() and copying.exception() is None and copying.result()
            self._copying, self._copy_failed_at_step = None, self._step if has_failed else None
        self._on_news()

    def _is_copy_open(self) -> bool:
        """A failed copy counts until the rank commits again, which after the last snapshot it does not.

        If this node is cut off, the next TAKE would give up the only snapshot that replicas can stand in for.
        """
        return self._copying is not None or (self._copy_failed_at_step == self._step and not self._order.is_last)

    def _grant(self) -> None:
        if not self._is_member or not self._wants:
            return
        wants, self._wants = self._wants, None
        if self._order.kind == KeepOrder.STOP:
            return
        try:
            room = self._memory.make_room(self._rank, wants["size"], wants["free"])
            self._send({"room": room.size}, [file.fd for file in room.files])
        except (NoRoomError, OSError) as error:
            self._send({"no_room": str(error)})

    def pass_on(self) -> None:
        """An order waits for the worker, whose start-up may take minutes, and for the buffers that it is about."""
        order, room = self._unsent, self._room
        if order is None:
            return
        if order.kind == KeepOrder.STOP:
            room.free()
            self._send({"stop": True})
        elif order.kind == KeepOrder.TAKE:
            if room.files and room.files[room.pair.target(order)].is_being_read:
                return
            self._send({"take": room.pair.begin(order)})
        elif order.kind == KeepOrder.RESTORE:
            room.pair.keep_only(order.snapshot)
            self._send({"restore": order.snapshot})
        elif not self._send_check(order):
            return
        if self._connection:
            self._unsent = None

    def _send_check(self, order: KeepOrder) -> bool:
        elsewhere = Elsewhere(id=order.snapshot, step=order.step)
        if order.from_keep_dir:
            elsewhere["folder"] = str(self.folder or "(this node has no --keep-dir)")
        elif order.resized:
            needed = (each.snapshot.parts[-1 if each.only_private else 0 :] for each in order.wanted)
            extents = {part.digest: self._memory.find(part.digest) for parts in needed for part in parts}
            if not all(extents.values()):
                return False
            for digest, extent in extents.items():
                assert extent is not None
                self._send({"part": {"digest": digest, "offset": extent.offset}}, [extent.file.fd])
            elsewhere["ranks"] = [list(map(part_of, each.snapshot.parts)) for each in order.wanted]
        elif found := self._room.pair.find(order.snapshot):
            self._send({"check": found[1], "others_follow": order.others_follow}, [self._room.files[found[0]].fd])
            return True
        else:
            return False
        self._send({"check_elsewhere": elsewhere, "others_follow": order.others_follow})
        return True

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
    checked = Sealed(
        id=int(sealed["id"]), step=int(sealed["step"]), size=int(sealed["size"]), checksum=int(sealed["checksum"])
    )
    if "parts" in sealed:
        parts = checked["parts"] = list(map(keep_messages.checked_part, sealed["parts"][: keep_messages.MAX_PARTS]))
        if keep_messages.offsets(part["size"] for part in parts)[-1] != checked["size"]:
            raise ValueError("the parts do not make up the snapshot")
        for part in parts:
            part["name"] = plain(part["name"])[:MAX_NAME]
        checked["world_size"] = int(sealed["world_size"])
    sums = sealed.get("replica_sums", [])[: keep_messages.MAX_REPLICA_SETS]
    checked["replica_sums"] = [ReplicaSum(replicas=int(x["replicas"]) % 2**64, sum=int(x["sum"]) % 2**64) for x in sums]
    return checked
