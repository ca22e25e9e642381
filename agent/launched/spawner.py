"""Starts an attempt's workers, and hands each one's connections to its rank."""

from __future__ import annotations

import asyncio
import functools
import socket
from collections.abc import Callable
from pathlib import Path

from nccl_supervisor.agent.launched.environment import worker_environment
from nccl_supervisor.agent.launched.launch import Launch, LaunchError
from nccl_supervisor.agent.launched.logs import Logs
from nccl_supervisor.agent.launched.standby import Standbys
from nccl_supervisor.agent.runtime.attempt import Attempt
from nccl_supervisor.agent.runtime.clock import Clock
from nccl_supervisor.agent.runtime.console import Console
from nccl_supervisor.agent.workers.listener import Connection, WorkerListener
from nccl_supervisor.agent.workers.process import ProcessTree
from nccl_supervisor.agent.workers.rank import Rank, Spawn
from nccl_supervisor.ncclext.shared.messages import RECIPE_VARIABLE, Hello
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec

_RESOLVE_TRIES = 5  # A second apart. A new pod's name can take a moment to appear.
_SLOWER_BESIDE_TRAINING = 3


class Spawner:
    """The socket at which this node's workers attach, their standbys, and the attempt that they were started for."""

    def __init__(self, launch: Launch, job: JobSpec, folder: Path, logs: Logs, console: Console, clock: Clock) -> None:
        self.standbys = Standbys(launch, logs, console, clock)
        self._launch = launch
        self._job = job
        self._logs = logs
        self._clock = clock
        self._listener = WorkerListener(folder / "workers.sock", self._serve_worker, console.say_once)
        self._attempt: Attempt | None = None
        self._started_at = 0.0
        self._start_up_s = 0.0  # The longest that a rank has taken to give its first recipe.
        self._starting: set[int] = set()

    async def start(self, attempt: Attempt, make_rank: Callable[[int, Spawn], Rank]) -> None:
        if attempt.start.node_rank:
            await _check_resolves(attempt.start.store.host)
        local_ranks = range(self._launch.workers)
        await self.standbys.choose([self._environment(attempt, local_rank) for local_rank in local_ranks])
        self._attempt, self._started_at, self._starting = attempt, self._clock.now(), set(local_ranks)
        self._listener.listen()
        for local_rank in local_ranks:
            number = attempt.start.first_rank + local_rank
            attempt.ranks[number] = make_rank(number, functools.partial(self._spawn, attempt, local_rank))

    def tend_standbys(self, attempt: Attempt) -> None:
        for local_rank, rank in enumerate(attempt.ranks.values()):
            # A wrapper would run its own lines too early.
            worker = rank.worker if rank.exit is None and rank.worker and rank.worker.pid == rank.tree.pid else None
            if worker and worker.recipe and RECIPE_VARIABLE in (environment := self._environment(attempt, local_rank)):
                if local_rank in self._starting:
                    self._starting.remove(local_rank)
                    self._start_up_s = max(self._start_up_s, self._clock.now() - self._started_at)
                self.standbys.tend(local_rank, worker.recipe, environment, _SLOWER_BESIDE_TRAINING * self._start_up_s)
        if attempt.number and all(rank.worker and rank.worker.heartbeat.collectives for rank in attempt.ranks.values()):
            self.standbys.advise_preload()
        self.standbys.end_if_memory_is_low()

    async def close(self) -> None:
        self._listener.close()
        await self.standbys.close()

    def _environment(self, attempt: Attempt, local_rank: int, error_file: str = "") -> dict[str, str]:
        return worker_environment(
            self._launch,
            attempt.start,
            local_rank=local_rank,
            attempt=attempt.number,
            job=self._job,
            socket=self._listener.path,
            error_file=error_file,
        )

    def _spawn(self, attempt: Attempt, local_rank: int, on_change: Callable[[], None]) -> ProcessTree:
        with self._logs.open(attempt.number, local_rank, attempt.start.first_rank + local_rank) as output:
            environment = self._environment(attempt, local_rank, output.error_file)
            warm = self.standbys.release(local_rank, environment, (output.stdout, output.stderr), on_change)
            command = self._launch.command
            return warm or ProcessTree(command, environment, on_change, stdout=output.stdout, stderr=output.stderr)

    async def _serve_worker(self, hello: Hello, connection: Connection) -> None:
        attempt = self._attempt
        if attempt and hello["attempt"] == attempt.number and (rank := attempt.ranks.get(hello["rank"])):
            await rank.serve(connection, hello["purpose"], int(hello["pid"]))


async def _check_resolves(host: str) -> None:
    """Otherwise the workers would try the name until their own timeout, and say little."""
    for tries_left in reversed(range(_RESOLVE_TRIES)):
        try:
            await asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
            return
        except (OSError, UnicodeError):
            await asyncio.sleep(1 if tries_left else 0)
    raise LaunchError(
        f"cannot resolve {host!r}, the first node's name. Give that node --local-addr with its IP address."
    )
