"""Keeps a paused worker ready for each rank, while a restart is left and memory is ample. See ncclext/standby."""

from __future__ import annotations

import asyncio
import contextlib
import json
import os
import socket
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from nccl_supervisor.agent.launched.environment import BOOT_FOLDER
from nccl_supervisor.agent.launched.launch import Launch
from nccl_supervisor.agent.launched.logs import Logs
from nccl_supervisor.agent.runtime.clock import Clock
from nccl_supervisor.agent.runtime.console import Console
from nccl_supervisor.agent.workers.process import ProcessTree
from nccl_supervisor.ncclext.shared import memfd, memory, messages
from nccl_supervisor.ncclext.shared.messages import Recipe
from nccl_supervisor.proto.text import plain, seconds_text

_BYTES_EACH = 1 << 30  # Twice what one takes with a CUDA build of torch and transformers.
# Of all memory: what must stay free for standbys to be started, and for them to be kept.
_SHARE_TO_START = 0.2
_SHARE_TO_KEEP = 0.1
_TRIES = 3  # In one attempt, for a standby that keeps dying.
_CHECK_S = 2.0
_CLOSE_S = 5.0
_SLOW_IMPORTS_S = 1.0

_FOR_ONE_ATTEMPT = (*messages.PER_ATTEMPT_VARIABLES, messages.RECIPE_VARIABLE)


class Standby:
    """One paused worker: its process, our socket to it, and the recipe that it has been given."""

    def __init__(
        self, command: list[str], environment: Mapping[str, str], output: Sequence[int | None], clock: Clock
    ) -> None:
        self.environment = _lasting(environment)
        self.recipe: Recipe | None = None
        self.refusal = ""  # Why it will not do.
        self.due_at = 0.0  # Its imports should be done by then.
        self._unanswered = 0
        self._clock = clock
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        with theirs:
            own = {name: value for name, value in environment.items() if name not in messages.PER_ATTEMPT_VARIABLES}
            own[messages.STANDBY_VARIABLE] = str(theirs.fileno())
            stdout, stderr = output
            self.tree = ProcessTree(
                command, own, clock.notify, stdout=stdout, stderr=stderr, pass_fds=[theirs.fileno()]
            )
        asyncio.get_running_loop().add_reader(self._socket, self._read)

    @property
    def failed(self) -> bool:
        return bool(self.refusal) or self.tree.status is not None

    @property
    def busy(self) -> bool:
        return self._unanswered > 0 and not self.failed

    def prepare(self, recipe: Recipe, *, use_gpus: bool) -> None:
        self.recipe = recipe
        self._unanswered += 1
        self._send(b"prepare", {**recipe, "use_gpus": use_gpus})

    def check(self) -> None:
        self._unanswered += 1
        self._send(b"check", None)

    def release(self, environment: Mapping[str, str], output: Sequence[int | None]) -> None:
        """`output` is as for Popen."""
        with open(os.devnull, "wb") as nowhere:
            fds = [own if fd is None else nowhere.fileno() if fd < 0 else fd for own, fd in enumerate(output, 1)]
            self._send(b"go", {name: environment[name] for name in messages.PER_ATTEMPT_VARIABLES}, fds)
        self._disconnect()

    def discard(self) -> None:
        self._disconnect()
        self.tree.kill()

    def _send(self, word: bytes, document: object, fds: Sequence[int] = ()) -> None:
        try:
            with open(memfd.create(), "w") as file:  # In a file, so that no size can block us.
                file.write(json.dumps(document))
                file.flush()
                socket.send_fds(self._socket, [word], [] if document is None else [file.fileno(), *fds])
        except OSError:
            self.tree.kill()

    def _read(self) -> None:
        try:
            answer = self._socket.recv(1024).decode(errors="replace")
        except OSError:
            answer = ""
        if answer == messages.STANDBY_READY:
            self._unanswered -= 1
        else:
            self.refusal = answer
            self.discard()
        self._clock.notify()

    def _disconnect(self) -> None:
        if self._socket.fileno() >= 0:
            asyncio.get_running_loop().remove_reader(self._socket)
            self._socket.close()


class Standbys:
    """This node's standbys, and how often each has been started in this attempt, by local rank."""

    def __init__(self, launch: Launch, logs: Logs, console: Console, clock: Clock) -> None:
        self._launch = launch
        self._logs = logs
        self._console = console
        self._clock = clock
        self._waiting: dict[int, Standby] = {}
        self._discarded: list[Standby] = []
        self._tries: Counter[int] = Counter()
        self._slow_imports: Mapping[str, float] = {}

    @property
    def loading(self) -> bool:
        return any(standby.busy for standby in self._waiting.values())

    @property
    def bytes(self) -> int:
        """Roughly what ending them would free."""
        return len(self._waiting) * _BYTES_EACH // 2

    def tend(self, local_rank: int, recipe: Recipe, environment: Mapping[str, str], start_up_s: float) -> None:
        """Called again and again while the rank trains. `start_up_s` is how long it has taken to get there."""
        if local_rank == 0:
            self._slow_imports = recipe.get("slow_imports", {})
        standby = self._waiting.get(local_rank)
        if standby and standby.failed:
            self._discard(local_rank)
        elif standby is None and self._tries[local_rank] < _TRIES and self._has_enough_memory():
            self._tries[local_rank] += 1
            output = self._logs.standby_output(local_rank)
            with contextlib.suppress(OSError):
                (BOOT_FOLDER / "sitecustomize.py").stat()  # Without it, the script would run at once.
                self._waiting[local_rank] = Standby(self._launch.command, environment, output, self._clock)
        if (standby := self._waiting.get(local_rank)) and standby.recipe is not recipe and not standby.busy:
            standby.prepare(recipe, use_gpus=self._launch.standbys_use_gpus)
            self._mention_left_out(recipe)
            standby.due_at = self._clock.now() + start_up_s

    def advise_preload(self) -> None:
        """Once the job trains again after a restart."""
        slow = sorted(self._slow_imports.items(), key=lambda each: -each[1])
        if sum(seconds for _, seconds in slow) >= _SLOW_IMPORTS_S:
            costs = ", ".join(f"{name} ({seconds_text(seconds)})" for name, seconds in slow)
            names = ",".join([*self._launch.preload, *(name for name, _ in slow)])
            advice = f"each restart waits for the import of {costs}. To have that done ahead, give --preload={names}"
            self._console.say_once(plain(advice), key="preload")

    def end_if_memory_is_low(self) -> None:
        if self._waiting and any(limit.free < _SHARE_TO_KEEP * limit.total for limit in memory.limits()):
            self._console.say_once("memory is running low, so the standbys are ended and a restart will be cold")
            self._tries.update(dict.fromkeys(range(self._launch.workers), _TRIES))
            self.discard_all()

    async def choose(self, environments: Sequence[Mapping[str, str]]) -> None:
        """Keep those that will behave as a new process would, in these environments."""
        for local_rank, standby in list(self._waiting.items()):
            if standby.environment != _lasting(environments[local_rank]):
                self._discard(local_rank)
        if len(self._waiting) == len(environments):  # Even half loaded, they are ahead of a cold start.
            due_at = max(standby.due_at for standby in self._waiting.values())
            await self._clock.until(lambda: not self.loading, due_at - self._clock.now())
        for local_rank, standby in list(self._waiting.items()):
            if standby.busy or standby.failed:
                self._discard(local_rank)
            else:
                standby.check()
        await self._clock.until(lambda: not self.loading, _CHECK_S)
        for local_rank in [number for number, standby in self._waiting.items() if standby.busy or standby.failed]:
            self._discard(local_rank)
        self._tries.clear()

    def release(
        self,
        local_rank: int,
        environment: Mapping[str, str],
        output: Sequence[int | None],
        on_change: Callable[[], None],
    ) -> ProcessTree | None:
        if (standby := self._waiting.pop(local_rank, None)) is None:
            return None
        standby.tree.on_change = on_change
        standby.release(environment, output)
        return standby.tree

    def discard_all(self) -> None:
        for local_rank in list(self._waiting):
            self._discard(local_rank)

    async def close(self) -> None:
        self.discard_all()
        await self._clock.until(lambda: all(standby.tree.gone for standby in self._discarded), _CLOSE_S)

    def _discard(self, local_rank: int) -> None:
        standby = self._waiting.pop(local_rank)
        standby.discard()
        self._discarded = [each for each in self._discarded if not each.tree.gone] + [standby]
        if standby.refusal:
            self._tries[local_rank] = _TRIES
            self._console.say_once(f"a restart will be cold, since {plain(standby.refusal)}")
        elif standby.failed and self._tries[local_rank] == _TRIES:
            self._console.say_once("a restart will be cold, since standbys keep dying")

    def _mention_left_out(self, recipe: Recipe) -> None:
        for name in set(self._launch.preload).difference(*(step["modules"] for step in recipe["steps"])):
            self._console.say_once(
                f"--preload {name} has no effect: the script does not import it before it sets up its group and logging"
            )

    def _has_enough_memory(self) -> bool:
        loaded = sum(not standby.busy for standby in self._waiting.values())
        needed = (self._launch.workers - loaded) * _BYTES_EACH
        if all(limit.free - needed >= _SHARE_TO_START * limit.total for limit in memory.limits()):
            return True
        self._console.say_once("too little memory is free for standbys, so a restart will be cold")
        return False


def _lasting(environment: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name not in _FOR_ONE_ATTEMPT}
