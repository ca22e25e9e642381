"""The workers that another launcher has started, from their first connection until an attempt takes them."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nccl_supervisor.agent.external.process import ExternalTree
from nccl_supervisor.agent.runtime.console import Console
from nccl_supervisor.agent.workers.listener import Connection, WorkerListener
from nccl_supervisor.agent.workers.rank import Rank, Spawn
from nccl_supervisor.ncclext.shared import procfs, versions
from nccl_supervisor.ncclext.shared.messages import FOR_EXIT_REPORT, FOR_MESSAGES, ExternalWorker, Hello
from nccl_supervisor.proto.transport import MAX_WORKERS
from nccl_supervisor.proto.v1.observation_pb2 import Heartbeat
from nccl_supervisor.proto.v1.supervisor_pb2 import Offer

_UNSEEN = (
    "cannot see the workers' processes, which are in another pid namespace or another user's. They measure their own "
    "work and end themselves. A rank that is stopped or holds the GIL shows no stack, and gets the busy timeout. "
    "To see more, set shareProcessNamespace and run both containers as one user."
)


@dataclass(eq=False)
class Arrival:
    """One external worker: its greeting, its rank, its process, and whether an attempt has taken it."""

    hello: Hello
    facts: ExternalWorker
    rank: Rank
    tree: ExternalTree
    taken: bool = False


class Arrivals:
    """The socket at which external workers attach, and every worker that has attached and may still matter."""

    def __init__(
        self, socket: Path, make_rank: Callable[[int, Spawn], Rank], on_change: Callable[[], None], console: Console
    ) -> None:
        self.listener = WorkerListener(socket, self._serve, console.say_once)
        self.count = 0  # Of all that have ever come.
        self._make_rank = make_rank
        self._on_change = on_change
        self._console = console
        self._known: dict[int, Arrival] = {}  # By key, in the order of their arrival.

    def expect(self, hello: Hello) -> Arrival:
        """For a worker that was attached to an earlier sidecar. It may be gone, or unable to speak."""
        versions.agree(hello)  # Otherwise we would refuse its connection, and then take it for a rank that hangs.
        arrival = self._arrival(hello)
        arrival.rank.attachment(hello["pid"])
        arrival.tree.follow()
        return arrival

    def candidates(self) -> list[Arrival]:
        """The free workers of one world, in the order of their ranks. Of several worlds, the largest."""
        worlds: dict[object, dict[int, Arrival]] = defaultdict(dict)
        for arrival in self._known.values():
            if not arrival.taken:
                facts = arrival.facts
                world = worlds[facts["world_size"], facts["store_port"], facts["restarts"]]
                if (earlier := world.get(arrival.rank.number)) is None or earlier.tree.gone:
                    world[arrival.rank.number] = arrival
        # A worker that has died stays with its world, so that a failure at the very start is named too.
        live = [world for world in worlds.values() if any(not a.tree.gone or a.tree.present for a in world.values())]
        kept = {arrival for world in live for arrival in world.values()}
        self._known = {key: a for key, a in self._known.items() if a in kept or not a.tree.gone or a.tree.present}
        largest = max(live, key=lambda world: next(iter(world.values())).facts["world_size"], default={})
        return [largest[rank] for rank in sorted(largest)]

    def kill_all(self) -> None:
        for arrival in self._known.values():
            arrival.tree.kill()

    def forget_all(self) -> None:
        """Their launcher has ended, so none of them belongs with the workers of the next."""
        for arrival in self._known.values():
            arrival.taken = True

    def _is_a_helper(self, rank: int, world_size: int, tree: ExternalTree) -> bool:
        """The process of an `async_save` makes a group of its own, in which it has its parent's place."""
        with contextlib.suppress(OSError):
            parent = int(procfs.stat(tree.pid)[4]) if tree.visible else None
            return any(
                (each.tree.pid, each.rank.number, each.facts["world_size"]) == (parent, rank, world_size)
                and each.rank.worker is not None
                and each.rank.worker.heartbeat.phase == Heartbeat.TRAINING
                for each in self._known.values()
            )
        return False

    def _arrival(self, hello: Hello) -> Arrival:
        facts, pid = hello["escorted"], int(hello["pid"])
        if facts is None or not 0 <= hello["rank"] < facts["world_size"] < 2**32:
            raise ValueError("not a worker of another launcher")
        if facts["key"] not in self._known:
            tree = ExternalTree(pid, facts, str(self.listener.path), self._on_change)

            def adopt(on_change: Callable[[], None]) -> ExternalTree:
                tree.on_change = on_change
                return tree

            rank = self._make_rank(hello["rank"], adopt)
            tree.ask_to_kill_itself = lambda: rank.worker.send({"die": True}) if rank.worker else None
            self._known[facts["key"]] = Arrival(
                hello, facts, rank, tree, self._is_a_helper(rank.number, facts["world_size"], tree)
            )
            self.count += 1
            self._on_change()
        return self._known[facts["key"]]

    async def _serve(self, hello: Hello, connection: Connection) -> None:
        arrival, purpose = self._arrival(hello), hello["purpose"]
        try:
            if purpose == FOR_EXIT_REPORT:
                await arrival.tree.read_exit_report(connection)
            else:
                if not arrival.tree.visible and purpose == FOR_MESSAGES and arrival.tree.present:
                    self._console.say_once(_UNSEEN)
                await arrival.rank.serve(connection, purpose, int(hello["pid"]))
        finally:
            arrival.tree.follow()


def offer_of(candidates: list[Arrival]) -> Offer | None:
    """None until the ranks are consecutive, as a node's are once all have come."""
    if not 0 < len(candidates) <= MAX_WORKERS:
        return None
    first, facts = candidates[0].rank.number, candidates[0].facts
    if candidates[-1].rank.number != first + len(candidates) - 1:
        return None
    return Offer(
        first_rank=first,
        workers=len(candidates),
        world_size=facts["world_size"],
        store_port=facts["store_port"],
        restarts=facts["restarts"],
        max_restarts=facts["max_restarts"],
    )
