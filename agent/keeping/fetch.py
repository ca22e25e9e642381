"""Puts together the snapshots that a CHECK wants on this node, from parts that are here or on other nodes.

Bytes go straight into the buffer that the worker will read. Its checksum then shows whether they were the right ones.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

from nccl_supervisor.agent.keeping.files import Extent
from nccl_supervisor.agent.keeping.memory import KeptMemory, NoRoomError, in_a_row, sealed_of
from nccl_supervisor.agent.keeping.peers import PeerClient
from nccl_supervisor.agent.system import background
from nccl_supervisor.agent.system.background import Progress
from nccl_supervisor.ncclext.shared import memory as machine
from nccl_supervisor.proto.text import size_text
from nccl_supervisor.proto.v1.keeping_pb2 import Holding, KeepOrder, Peer


class FetchError(Exception):
    """A part could not be had. `agent` is the one that should have given it, if any."""

    def __init__(self, text: str, agent: str = "") -> None:
        super().__init__(text)
        self.agent = agent


async def fetch(order: KeepOrder, memory: KeptMemory, connect: Callable[[Peer], PeerClient]) -> int:
    """Returns how many bytes came from other nodes. Raises FetchError or NoRoomError."""
    memory.shrink_former_rooms(order.snapshot)  # Or the node would hold a third copy.
    wanted = [each for each in order.wanted if order.resized or not memory.room(each.rank).pair.find(order.snapshot)]
    parts = {part.digest: part for each in wanted for part in each.snapshot.parts[-1 if each.only_private else 0 :]}
    here = {digest: found for digest in parts if (found := memory.find(digest))}
    peers = {digest: source.peer for source in order.sources for digest in source.digests}
    if lacking := parts.keys() - here.keys() - peers.keys():
        raise FetchError(f"it no longer holds the kept {parts[min(lacking)].name}")
    if order.resized:
        targets = [(digest, Extent.alone(part.size)) for digest, part in parts.items() if digest not in here]
    else:
        targets = [pair for each in wanted for pair in _make_room(each, memory)]
    if (needed := sum(target.size for _, target in targets)) > (free := machine.free_bytes() + memory.reclaimable()):
        raise NoRoomError(f"that needs {size_text(needed)}, and its agent has {size_text(free)} of memory free")
    # A part that several ranks share crosses the network once.
    arriving = {digest: target for digest, target in targets if digest not in here}
    here |= arriving
    progress = Progress()

    def receive(digest: str) -> None:
        peer = peers[digest]
        try:
            with contextlib.closing(connect(peer)) as client:
                client.get(digest, arriving[digest], progress)
        except OSError as error:
            text = f"{peer.node} did not give the kept {parts[digest].name}: {background.reason(error)}"
            raise FetchError(text, peer.agent) from None

    def copy(digest: str, target: Extent) -> None:
        target.fill(progress.watching(here[digest].pieces()))

    try:
        await background.each_in_threads(functools.partial(receive, digest) for digest in arriving)
        await background.each_in_threads(functools.partial(copy, *each) for each in targets if each[1] != here[each[0]])
    finally:
        progress.is_abandoned = True
    if order.resized:
        memory.loose |= arriving
    for each in () if order.resized else wanted:
        memory.room(each.rank).pair.adopt(sealed_of(each.snapshot))
    return sum(target.size for target in arriving.values())


def _make_room(wanted: Holding, memory: KeptMemory) -> list[tuple[str, Extent]]:
    """In a fresh file, whose gaps are zeros and which no abandoned copy still writes to."""
    sealed = sealed_of(wanted.snapshot)
    room = memory.make_room(wanted.rank, sealed["size"], machine.free_bytes())
    room.shrink_to(0)
    extents = in_a_row(room.files[0], sealed["parts"])
    return [(part["digest"], extent) for part, extent in zip(sealed["parts"], extents, strict=True)]
