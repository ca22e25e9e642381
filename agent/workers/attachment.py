"""What the agent has heard from one worker."""

from __future__ import annotations

import json
import math
import signal
from collections import deque
from collections.abc import Callable

from nccl_supervisor.agent.runtime.clock import Clock
from nccl_supervisor.agent.workers.checks import PendingChecks
from nccl_supervisor.agent.workers.decoding import decode
from nccl_supervisor.agent.workers.listener import Connection
from nccl_supervisor.ncclext.shared import messages
from nccl_supervisor.ncclext.shared.messages import (
    FOR_DUMPS,
    FOR_SIGNALS,
    AgentMessage,
    Links,
    Recipe,
    Usage,
    WorkerMessage,
)
from nccl_supervisor.ncclext.shared.timeouts import SILENT_AFTER_S
from nccl_supervisor.proto.v1.observation_pb2 import BlindSpot, Heartbeat, Look, PendingSave

_MAX_DUMP_BYTES = 1 << 20
_RATE_WINDOW_S = 10.0
_SAVE_OR_LEAVE = {
    signal.SIGTERM,
    signal.SIGINT,
    signal.SIGHUP,
    signal.SIGQUIT,
    signal.SIGXCPU,
    signal.SIGUSR1,
    signal.SIGUSR2,
}
# A message with one of these keys is passed on at once. So is a heartbeat that differs in `messages.news`.
_NEWS = frozenset(
    {"thread_id", "look", "links", "blind_spots", "warning", "fenced", "aborted", "pending_save", "failed_save"}
)


class Attachment:
    """The connections of one worker's process, and the latest of everything that it has sent."""

    def __init__(self, pid: int, clock: Clock, on_news: Callable[[], None], warn: Callable[[str], None]) -> None:
        self.pid = pid
        self.thread_id = 0
        self.heartbeat = Heartbeat()
        self.look: Look | None = None
        self.moved_at = clock.now()
        self.ended_at: float | None = None
        self.answered = 0  # The id of the last look.
        self.abortable: bool | None = None  # None until it is fenced.
        self.aborted: bool | None = None
        self.recorder = ""  # The end of its Flight Recorder, as of its last evidence.
        self.recipe: Recipe | None = None
        self.blind_spots: list[BlindSpot] = []
        self.links: Links = {"ras_address": "", "retry_s": 0.0}  # As of its last look.
        self.usage: Usage | None = None  # Its own measure, until it has been used.
        self.watches_saves = False
        self.saved_at: float | None = None
        self.checks = PendingChecks(on_news)
        self.pending_save: PendingSave | None = None
        self.failed_save: PendingSave | None = None  # Until it begins another.
        self.save_has_returned = False  # Since it last told of that one.
        self.owes_save = False  # It has yet to answer `ask_for_save`.
        self.dump = b""
        self.dump_grew_at = 0.0
        self.caught = -math.inf, 0  # When the script last caught a signal that asks it to save or to leave, and which.
        self.open_connections = 0
        self._connection: Connection | None = None
        self._clock = clock
        self._on_news = on_news
        self._warn = warn
        self._heard_at = clock.now()
        self._paused_until = 0.0
        self._counts: deque[tuple[float, int]] = deque()

    @property
    def connected(self) -> bool:
        return self._connection is not None

    @property
    def silent(self) -> bool:
        return self._clock.now() - self._heard_at >= SILENT_AFTER_S

    @property
    def paused(self) -> bool:
        return self._clock.now() < self._paused_until

    @property
    def collectives_per_s(self) -> float:
        if len(self._counts) < 2:
            return 0.0
        (first_at, first), (_, last) = self._counts[0], self._counts[-1]
        return max(last - first, 0) / max(self._clock.now() - first_at, 1e-3)

    @property
    def tells_of_saves(self) -> bool:
        return self._connection is not None and self._connection.version >= 4

    def ask_for_save(self) -> None:
        self.owes_save = self.abortable is None
        self.send({"tell_of_saves": True})

    def send(self, message: AgentMessage) -> None:
        if self._connection:
            self._connection.send(message)

    async def serve(self, connection: Connection, purpose: str) -> None:
        self.open_connections += 1
        try:
            readers = {FOR_DUMPS: self._read_dumps, FOR_SIGNALS: self._read_signals}
            await readers.get(purpose, self._read_messages)(connection)
        finally:
            self.open_connections -= 1
            self._on_news()

    async def _read_dumps(self, connection: Connection) -> None:
        while data := await connection.read():
            self.dump, self.dump_grew_at = (self.dump + data)[-_MAX_DUMP_BYTES:], self._clock.now()

    async def _read_signals(self, connection: Connection) -> None:
        while numbers := await connection.read():
            for number in filter(_SAVE_OR_LEAVE.__contains__, numbers):
                self.caught = self._clock.now(), number

    async def _read_messages(self, connection: Connection) -> None:
        self._connection = connection
        try:
            while line := await connection.read_line():
                self._take(json.loads(line))
        except (ValueError, TypeError, AttributeError) as error:
            self._warn(f"it is no longer watched, after a message that we cannot read: {error}")
        finally:
            self._connection, self.owes_save = None, False

    def _take(self, message: WorkerMessage) -> None:
        now = self._heard_at = self._clock.now()
        news = not _NEWS.isdisjoint(message.keys())
        if "heartbeat" in message:
            news |= self._take_heartbeat(decode(Heartbeat, message["heartbeat"]), now)
        if "look" in message:
            self.look = decode(Look, message["look"])
            self.answered = self.look.id or self.answered
            if self.ended_at is None and (self.look.HasField("ending") or self.look.HasField("error")):
                self.ended_at = now
        if "blind_spots" in message:
            self.blind_spots = [decode(BlindSpot, spot) for spot in message["blind_spots"]]
        elif "warning" in message:
            self._warn(message["warning"])
        if "saves" in message:
            self.watches_saves, age_s = True, message["saves"].get("since_last_s")
            self.saved_at = None if age_s is None else now - age_s
        if "checks" in message:
            self.checks.add(message["checks"])
        if "pending_save" in message:
            save, self.owes_save, self.save_has_returned = message["pending_save"], False, False
            self.pending_save = decode(PendingSave, save) if save else None
            self.failed_save = None if save and save["in_background"] else self.failed_save
        if "failed_save" in message:
            self.pending_save, self.failed_save = None, decode(PendingSave, message["failed_save"])
        if "pause_s" in message:
            self._paused_until = now + message["pause_s"]
            self.moved_at = now
        self.save_has_returned = message.get("save_returned", self.save_has_returned)
        self.thread_id = message.get("thread_id", self.thread_id)
        self.recorder = message.get("recorder", self.recorder)
        self.links = message.get("links", self.links)
        self.recipe = message.get("recipe", self.recipe)
        self.usage = message.get("usage", self.usage)
        self.abortable = message.get("fenced", self.abortable)
        self.owes_save &= self.abortable is None  # A fenced worker has said all.
        self.aborted = message.get("aborted", self.aborted)
        if news:
            self._on_news()

    def _take_heartbeat(self, heartbeat: Heartbeat, now: float) -> bool:
        before, self.heartbeat = self.heartbeat, heartbeat
        if (heartbeat.progress, heartbeat.phase) != (before.progress, before.phase):
            self.moved_at = max(self.moved_at, now - (heartbeat.still_s if heartbeat.phase == before.phase else 0))
        if heartbeat.collectives:
            self._counts.append((now, heartbeat.collectives))
            while now - self._counts[0][0] > _RATE_WINDOW_S:
                self._counts.popleft()
        return _news(heartbeat) != _news(before)


def _news(heartbeat: Heartbeat) -> object:
    return messages.news(heartbeat.phase, heartbeat.seems_waiting, heartbeat.watchdog_error, heartbeat.collectives)
