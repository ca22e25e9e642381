"""One node's part in keeping one job's state: it passes orders to its ranks, and does what crosses nodes or disks."""

from __future__ import annotations

import asyncio
import functools
from collections.abc import Callable, Coroutine, Mapping
from dataclasses import dataclass
from typing import TypeVar

from nccl_supervisor.agent.core import events
from nccl_supervisor.agent.keeping.disk import Disk
from nccl_supervisor.agent.keeping.fetch import FetchError, fetch
from nccl_supervisor.agent.keeping.folder import Folder
from nccl_supervisor.agent.keeping.link import KeepLink
from nccl_supervisor.agent.keeping.memory import KeptMemory, NoRoomError
from nccl_supervisor.agent.keeping.neighbour import Neighbour
from nccl_supervisor.agent.keeping.peers import PeerClient, PeerServer, PeerSettings
from nccl_supervisor.agent.runtime.clock import Clock
from nccl_supervisor.agent.system import background
from nccl_supervisor.proto.text import plain, seconds_text, size_text
from nccl_supervisor.proto.timeouts import REMIND_EVERY_S
from nccl_supervisor.proto.v1.keep_dir_pb2 import DiskOrder
from nccl_supervisor.proto.v1.keeping_pb2 import KeepOrder, NodeKeeping, Peer
from nccl_supervisor.proto.v1.supervisor_pb2 import Hello

_T = TypeVar("_T")


@dataclass(frozen=True)
class KeepSettings:
    """What the flags say of kept state."""

    memory: int | None = None  # The bytes of --keep-memory.
    folder: Folder | None = None
    peers: PeerSettings | None = None  # None if the job can have no other node.


class NodeKeeper:
    """The node's memory, its ranks' links, its port for other agents, and the fetch that is under way."""

    def __init__(
        self,
        settings: KeepSettings,
        memory: KeptMemory,
        hello: Hello,
        clock: Clock,
        say: Callable[[str], None],
        handle: Callable[[events.KeptChanged | events.DiskAnswered], None],
    ) -> None:
        self.expects_state: Callable[[], bool] = lambda: False  # From another node or from the disk.
        self._settings = settings
        self._memory = memory
        self._hello = hello  # Its job's id is settled by the Welcome.
        self._clock = clock
        self._say = say
        self._handle = handle
        self._links: Mapping[int, KeepLink] = {}
        self._disk = Disk(settings.folder, memory, lambda answer: handle(events.DiskAnswered(answer)), self._pass_on)
        self._neighbour = Neighbour(self._connect, clock, say)
        self._told = NodeKeeping()
        self._last_order_id = 0
        self._listening: asyncio.Task[None] | None = None
        self._fetching: asyncio.Task[None] | None = None
        self._tasks: set[asyncio.Task[object]] = set()

    def make_link(self, rank: int, on_news: Callable[[], None]) -> KeepLink:
        def note_news() -> None:
            if self._settings.peers and self._listening is None:  # A job that keeps nothing opens no port.
                self._listening = self._spawn(self._listen(self._settings.peers))
            on_news()

        link = KeepLink(rank, self._memory, self._clock, note_news)
        link.expects_state = lambda: self.expects_state()
        link.folder = self._settings.folder.path if self._settings.folder else None
        link.give_copy = lambda *copy: self._spawn(self._neighbour.give(*copy))
        return link

    def begin_attempt(self, links: Mapping[int, KeepLink]) -> None:
        self._links = links
        self._memory.serve(links)
        for link in links.values():
            link.admit()

    def end_attempt(self) -> None:
        self._cancel_fetch()
        self._links = {}
        self._tell()

    def obey(self, order: KeepOrder) -> None:
        if order.id <= self._last_order_id or not self._links:
            return
        self._last_order_id = order.id
        self._cancel_fetch()
        if order.kind != KeepOrder.CHECK:
            self._memory.drop_what_has_moved()
            self._memory.drop_copies(order.id, but=order.snapshot)
        if order.is_last:
            self._disk.give_way()
        for link in self._links.values():
            link.obey(order)
        if order.wanted:
            self._fetching = self._spawn(self._fetch(order))

    def use_disk(self, order: DiskOrder) -> None:
        self._disk.obey(order, self._hello.job.id)

    def forget(self) -> None:
        self._memory.drop_all()
        self._tell()

    def close(self) -> None:
        self._disk.abandon()
        self._memory.drop_all()
        for task in self._tasks:
            task.cancel()

    def _tell(self) -> None:
        told = NodeKeeping(holdings=self._memory.holdings())
        told.MergeFrom(self._told)
        if told.holdings or self._listening or told.done_order:
            self._handle(events.KeptChanged(told))

    def _pass_on(self) -> None:
        for link in self._links.values():
            link.pass_on()

    async def _listen(self, settings: PeerSettings) -> None:
        me, credential = (
            Peer(agent=self._hello.agent_id, node=self._hello.node),
            settings.credential(self._hello.job.id),
        )
        try:
            server = await background.in_thread(functools.partial(PeerServer, settings, me, credential, self._memory))
        except (OSError, ImportError) as error:
            self._say(f"kept state cannot leave this node, which cannot listen for others: {background.reason(error)}")
            return
        self._told.peer.CopyFrom(server.address)
        self._tell()
        await server.run()

    def _connect(self, peer: Peer) -> PeerClient:
        if (settings := self._settings.peers) is None:
            raise OSError("this node has no token")
        return PeerClient(peer, settings.credential(self._hello.job.id), uses_tls=settings.uses_tls)

    async def _fetch(self, order: KeepOrder) -> None:
        began_at, failure, agent = self._clock.now(), "", ""
        reminding = self._spawn(self._remind())
        try:
            if size := await fetch(order, self._memory, self._connect):
                givers = plain(", ".join(source.peer.node for source in order.sources[:3]))
                took = seconds_text(self._clock.now() - began_at)
                self._say(f"took {size_text(size)} of step {order.step:,} from {givers} in {took}")
        except (FetchError, NoRoomError, OSError, ValueError) as error:
            failure, agent = background.reason(error), error.agent if isinstance(error, FetchError) else ""
        finally:
            reminding.cancel()
        self._told.done_order, self._told.failure, self._told.failed_agent = order.id, failure, agent
        self._tell()
        self._pass_on()

    async def _remind(self) -> None:
        """A worker that hears nothing for long gives up."""
        while True:
            await asyncio.sleep(REMIND_EVERY_S)
            for link in self._links.values():
                link.remind()

    def _cancel_fetch(self) -> None:
        if self._fetching:
            self._fetching.cancel()

    def _spawn(self, work: Coroutine[None, None, _T]) -> asyncio.Task[_T]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task
