"""Gives one other node a copy of each rank's private part. With that, replicas can stand in for this node."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
from collections.abc import Callable

from nccl_supervisor.agent.keeping.files import Extent
from nccl_supervisor.agent.keeping.peers import PeerClient
from nccl_supervisor.agent.runtime.clock import Clock
from nccl_supervisor.agent.system import background
from nccl_supervisor.proto.text import plain, size_text
from nccl_supervisor.proto.transport import MAX_PRIVATE_BYTES
from nccl_supervisor.proto.v1.keeping_pb2 import Holding, Peer

_FIRST_PAUSE_S = 5.0
_LONGEST_PAUSE_S = 600.0
_TOO_LARGE = (
    f"a rank's plain values and small tensors exceed {size_text(MAX_PRIVATE_BYTES)}, so no other node gets a copy. "
    "Replicas cannot stand in for this node. Training goes on."
)


class Neighbour:
    """The connection to that node. After a failure it is left alone for a while, since snapshots wait for copies."""

    def __init__(self, connect: Callable[[Peer], PeerClient], clock: Clock, warn: Callable[[str], None]) -> None:
        self._connect = connect
        self._clock = clock
        self._warn = warn
        self._turn = asyncio.Lock()
        self._peer = Peer()
        self._client: PeerClient | None = None
        self._failures = 0
        self._paused_until = -math.inf

    async def give(self, peer: Peer, holding: Holding, private: Extent) -> bool:
        """Returns whether it has tried and failed."""
        if private.size > MAX_PRIVATE_BYTES:
            self._warn(_TOO_LARGE)
            return False
        async with self._turn:
            if peer != self._peer:
                self._close()
                self._peer, self._failures, self._paused_until = peer, 0, -math.inf
            if self._clock.now() < self._paused_until:
                return False
            try:
                await background.in_thread(functools.partial(self._put, holding, private))
                self._failures = 0
            except OSError as error:
                self._note_failure(error)
            return self._failures > 0

    def _note_failure(self, error: OSError) -> None:
        self._close()
        self._paused_until = self._clock.now() + min(_FIRST_PAUSE_S * 2 ** min(self._failures, 10), _LONGEST_PAUSE_S)
        self._failures += 1
        if self._failures == 2:  # The first may mean only that it has died, which has an incident of its own.
            where = plain(f"{self._peer.node} at {self._peer.host}:{self._peer.port}: {background.reason(error)}")
            self._warn(f"cannot reach {where}. Replicas cannot stand in for this node until it can. Training goes on.")

    def _put(self, holding: Holding, private: Extent) -> None:
        if self._client:
            with contextlib.suppress(OSError):
                return self._client.put(holding, private)
            self._close()  # The other side ends a connection that is idle for long.
        self._client = self._connect(self._peer)
        return self._client.put(holding, private)

    def _close(self) -> None:
        if self._client:
            self._client.close()
        self._client = None
