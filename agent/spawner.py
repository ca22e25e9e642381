"""Starts an attempt's workers, and hands each one's connections to its rank."""

from __future__ import annotations

import asyncio
import functools
import socket
from collections.abc import Callable
from pathlib import Path

from nccl_supervisor.agent.attempt import Attempt
from nccl_supervisor.agent.clock import Clock
from nccl_supervisor.agent.console import Console
from nccl_supervisor.agent.environment import worker_environment
from nccl_supervisor.agent.launch import Launch, LaunchError
from nccl_supervisor.agent.listener import Connection, WorkerListener
from nccl_supervisor.agent.logs import Logs
from nccl_supervisor.agent.oom import OomWitness
from nccl_supervisor.agent.process import ProcessTree
from nccl_supervisor.agent.rank import Rank
from nccl_supervisor.ncclext.messages import Hello
from nccl_supervisor.proto.text import plain

_RESOLVE_TRIES = 5  # A second apart. A new pod's name can take a moment to appear.


class Spawner:
    def __init__(
        self, launch: Launch, max_restarts: int, folder: Path, logs: Logs, console: Console, clock: Clock
    ) -> None:
        self.oom = OomWitness()
        self._launch = launch
        self._max_restarts = max_restarts
        self._logs = logs
        self._console = console
        self._clock = clock
        self._listener = WorkerListener(folder / "workers.sock", self._serve_worker)
        self._attempt: Attempt | None = None

    async def start(self, attempt: Attempt, on_news: Callable[[Rank], None]) -> None:
        if attempt.start.node_rank:
            await _check_resolves(attempt.start.store.host)
        self._attempt = attempt
        self._listener.listen()
        for local_rank in range(self._launch.workers):
            number = attempt.start.first_rank + local_rank
            spawn, warn = functools.partial(self._spawn, attempt, local_rank), functools.partial(self._warn, number)
            attempt.ranks[number] = Rank(number, spawn, self._clock, self.oom, on_news, warn)

    def close(self) -> None:
        self._listener.close()

    def _spawn(self, attempt: Attempt, local_rank: int, on_change: Callable[[], None]) -> ProcessTree:
        with self._logs.open(attempt.number, local_rank, attempt.start.first_rank + local_rank) as output:
            environment = worker_environment(
                self._launch,
                attempt.start,
                local_rank=local_rank,
                attempt=attempt.number,
                max_restarts=self._max_restarts,
                socket=self._listener.path,
                error_file=output.error_file,
            )
            return ProcessTree(self._launch.command, environment, on_change, stdout=output.stdout, stderr=output.stderr)

    async def _serve_worker(self, hello: Hello, connection: Connection) -> None:
        attempt = self._attempt
        if attempt and hello["attempt"] == attempt.number and (rank := attempt.ranks.get(hello["rank"])):
            await rank.attachment(int(hello["pid"])).serve(connection, for_dumps=hello["for_dumps"])

    def _warn(self, rank: int, text: str) -> None:
        self._console.say_once(f"rank {rank}: {plain(text)}", key=text)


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
