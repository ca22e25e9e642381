"""One rank of one attempt: its process tree, what it tells us, and what we see from outside."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import signal
from collections.abc import Callable

from nccl_supervisor.agent.keeping.link import KeepLink
from nccl_supervisor.agent.probes import activity
from nccl_supervisor.agent.probes.oom import OomDetector
from nccl_supervisor.agent.runtime.clock import Clock
from nccl_supervisor.agent.workers import dumps
from nccl_supervisor.agent.workers.attachment import Attachment
from nccl_supervisor.agent.workers.listener import Connection
from nccl_supervisor.agent.workers.process import Tree, catches
from nccl_supervisor.ncclext.shared import reading
from nccl_supervisor.ncclext.shared.messages import DUMP_SIGNAL, FOR_KEEPING, Usage
from nccl_supervisor.proto.v1.observation_pb2 import (
    BlindSpot,
    Exit,
    Heartbeat,
    Look,
    PendingSave,
    RankObservation,
    Saves,
)

_LAST_WORDS_S = 0.2
_DUMP_S = 0.3
_OVER = (PendingSave.DIED, PendingSave.FAILED)
_SIGNAL_EXPLAINS_EXIT_S = 600.0
_DUMP_QUIET_S = 0.02
_STOP_STATUSES = (-signal.SIGTERM, 128 + signal.SIGTERM, -signal.SIGINT, 128 + signal.SIGINT)

Spawn = Callable[[Callable[[], None]], Tree]  # Takes the function to call when the tree changes.


class Rank:
    """A rank's process tree, the Pythons in it that have attached, its last stack dump, and its exit."""

    def __init__(
        self,
        number: int,
        spawn: Spawn,
        clock: Clock,
        oom: OomDetector,
        on_news: Callable[[Rank], None],
        warn: Callable[[str], None],
        make_link: Callable[[int, Callable[[], None]], KeepLink],
    ) -> None:
        self.number = number
        self.keeping = make_link(number, lambda: on_news(self))
        self.exit: Exit | None = None  # Set once its last words are in.
        self.meter = activity.ActivityMeter(clock.now())
        self.child_save: PendingSave | None = None  # In a process that it has started, as of the last look at those.
        self.cut_save: PendingSave | None = None  # What was unfinished when we ended it.
        self.save_is_awaited = False
        self._clock = clock
        self._oom = oom
        self._on_news = on_news
        self._warn = warn
        self._attachments: list[Attachment] = []
        self._exited_at: float | None = None
        self._settling: asyncio.Task[None] | None = None
        self._dump: dumps.Dump | None = None
        self._sent_look: Look | None = None
        self.tree = spawn(self._tree_changed)

    @property
    def worker(self) -> Attachment | None:
        """The process that speaks for the rank. A wrapper may run other Pythons before or beside it, or be one."""
        if len(self._attachments) == 1 and self._attachments[0].pid == self.tree.pid:
            return self._attachments[0]
        root = next((each for each in reversed(self._attachments) if each.pid == self.tree.pid), None)
        known = [each for each in self._attachments if root in (None, each) or not _has_own_numbering(each)]
        live = [each for each in known if each.connected]
        # One that has gone without last words may have had a group for less than a poll.
        unended = [each for each in reversed(known) if each.ended_at is None and each is not root]
        best_first = itertools.chain(
            (each for each in live if each.heartbeat.phase == Heartbeat.TRAINING),  # Its helpers may have groups too.
            filter(_has_had_group, reversed(live)),
            (each for each in live if each.heartbeat.seems_waiting),  # For its group to be made.
            filter(_has_had_group, reversed(known)),
            (each for each in unended if each.connected),
            [root] if root else unended,
        )
        return next(best_first, None)

    @property
    def listening(self) -> Attachment | None:
        """The worker, if it can answer now."""
        worker = self.worker
        return worker if worker and worker.connected and not worker.silent and self.exit is None else None

    @property
    def unwatched(self) -> bool:
        """No Python has attached. Or it lives on without our thread, after an exec or a failure of that thread."""
        worker = self.worker
        if worker is None:
            return True
        alive = self.tree.status is None if worker.pid == self.tree.pid else bool(worker.open_connections)
        # One that has never spoken was attached to an earlier sidecar, and cannot come back while it holds the GIL.
        return alive and not worker.connected and worker.ended_at is None and worker.silent and bool(worker.thread_id)

    @property
    def has_no_group(self) -> bool:
        """A Python of it is attached, and neither has had a group nor is making one."""
        worker = self.listening
        if not (worker and self.tree.visible):
            return False
        return not (_has_had_group(worker) or worker.heartbeat.seems_waiting or worker.blind_spots)

    @property
    def attached_pids(self) -> set[int]:
        return {each.pid for each in self._attachments}

    @property
    def finished(self) -> bool:
        """A shell script may die of a signal while its Python is still saving."""
        return self.exit is not None and not (self.worker and self.worker.connected)

    @property
    def pending_save(self) -> PendingSave | None:
        worker = self.worker
        own = worker.pending_save if worker else None
        if self.cut_save or not (worker and own):
            return self.cut_save or self.child_save or (worker.failed_save if worker else None)
        if own.state == PendingSave.WAITS_FOR_PROCESS and self.child_save:
            return PendingSave(
                state=self.child_save.state, site=self.child_save.site, path=own.path, in_background=True
            )
        if not worker.connected:
            was_cut = own.in_background and not worker.save_has_returned
            died = PendingSave(state=PendingSave.DIED, site=own.site, path=own.path) if was_cut else None
            return self.child_save or died
        return self.child_save if self.child_save and own.state == PendingSave.WAITS_FOR_PEERS else own

    @property
    def is_saving(self) -> bool:
        return not self.cut_save and (save := self.pending_save) is not None and save.state not in _OVER

    def attachment(self, pid: int) -> Attachment:
        known = next((each for each in self._attachments if each.pid == pid and each.open_connections), None)
        if known is None and pid == self.tree.pid and self.worker and self.worker.pid == pid:
            known = self.worker if not self.worker.thread_id else None  # It has been expected.
        if known is None:
            known = Attachment(pid, self._clock, lambda: self._on_news(self), self._warn)
            self._attachments = [each for each in self._attachments if each.open_connections] + [known]
        return known

    async def serve(self, connection: Connection, purpose: str, pid: int) -> None:
        if purpose == FOR_KEEPING:
            await self.keeping.serve(connection)
        else:
            await self.attachment(pid).serve(connection, purpose)

    def pass_on(self, number: int) -> bool:
        """Send a signal that would kill a process without a handler only to those that have one."""
        worker = self.worker
        pids = {self.tree.pid, worker.pid if worker and worker.connected else self.tree.pid}
        handlers = [pid for pid in pids if self.exit is None and catches(pid, number)]
        for pid in handlers:
            with contextlib.suppress(OSError):
                os.kill(pid, number)
        return bool(handlers)

    def signal_without_children(self, number: int) -> None:
        for pid in {self.tree.pid, self.worker.pid if self.worker else self.tree.pid} if self.exit is None else ():
            with contextlib.suppress(OSError):
                os.kill(pid, number)

    def has_handler(self, number: int) -> bool:
        return self.tree.visible and catches(self.worker.pid if self.worker else self.tree.pid, number)

    def to_measure(self) -> activity.Tree | Usage | None:
        worker = self.worker
        if self.tree.visible:
            return activity.Tree(self.tree.root_pid, worker.pid if worker else 0, worker.thread_id if worker else 0)
        if worker is None:
            return None
        usage, worker.usage = worker.usage, None
        return usage

    async def dump_stacks(self) -> None:
        """Have faulthandler write the stacks of a worker that cannot answer.

        It reads frames without a lock, so this is for deep looks only. The signal is aimed at our own thread,
        where it cuts short no system call of the script's.
        """
        worker = self.worker
        if not (worker and worker.open_connections and self.tree.visible) or activity.stop_state(worker.pid)[0]:
            return
        worker.dump = b""
        if catches(worker.pid, DUMP_SIGNAL):
            with contextlib.suppress(OSError):
                os.kill(worker.thread_id if worker.connected and worker.thread_id else worker.pid, DUMP_SIGNAL)
            deadline = self._clock.now() + _DUMP_S
            while (now := self._clock.now()) < deadline:
                if worker.dump and now - worker.dump_grew_at >= _DUMP_QUIET_S:
                    break
                await asyncio.sleep(_DUMP_QUIET_S)
        await self._parse_dump(worker)

    @property
    def dump_shows_save(self) -> bool:
        return self._dump is not None and reading.in_save(self._dump.main)

    def observation(self, *, whole: bool = False) -> RankObservation:
        now, worker = self._clock.now(), self.worker
        pid = worker.pid if worker else self.tree.pid
        seen = RankObservation(rank=self.number, pid=pid, exit=self.exit, keeping=self.keeping.observation())
        seen.signalled, seen.found_by_group = self.tree.signalled, self.tree.found_by_group
        ends = [at for at in (self._exited_at, worker.ended_at if worker else None) if at is not None]
        if ends:
            seen.ended_s = now - min(ends)
        if worker and worker.watches_saves:
            seen.saves.CopyFrom(Saves(since_last_s=None if worker.saved_at is None else now - worker.saved_at))
        if save := self.pending_save:
            seen.pending_save.CopyFrom(save)
            seen.pending_save.awaited = self.save_is_awaited
        if worker is None or self.unwatched:
            return seen
        seen.heartbeat.CopyFrom(worker.heartbeat)
        seen.blind_spots.extend(worker.blind_spots)
        seen.link_retry_s, seen.has_ras = worker.links["retry_s"], bool(worker.links["ras_address"])
        seen.wrapped = worker.pid != self.tree.pid
        seen.python_gone = seen.wrapped and not worker.open_connections and self.exit is None
        if worker.look and (whole or worker.look is not self._sent_look):
            seen.look.CopyFrom(worker.look)
            self._sent_look = worker.look
        if self.exit is None:
            seen.silent, seen.paused, seen.collectives_per_s = worker.silent, worker.paused, worker.collectives_per_s
            self.meter.note_progress(worker.moved_at)
            if measured := self.meter.activity(now):
                seen.activity.CopyFrom(measured)
            if self.tree.visible and (worker.silent or measured):
                seen.stopped, seen.traced = activity.stop_state(worker.pid)
            if not worker.silent:
                self._dump = None
        if self._dump:
            seen.dumped_stacks.extend(self._dump.stacks)
            seen.died_in_native_thread = self._dump.died_in_native_thread
            if self._dump.site:
                seen.dumped_site.CopyFrom(self._dump.site)
        return seen

    def _tree_changed(self) -> None:
        if self.tree.status is not None and self._settling is None:
            self._exited_at = self._clock.now()
            self._settling = asyncio.create_task(self._settle(self.tree.status))
        self._on_news(self)

    async def _settle(self, status: int) -> None:
        """The exit is reported together with whatever the worker had still written."""
        await self._clock.until(lambda: not any(each.open_connections for each in self._attachments), _LAST_WORDS_S)
        self._dump, self._sent_look, worker = None, None, self.worker
        if worker and b"Fatal Python error" in worker.dump:
            await self._parse_dump(worker)
        if self.tree.error:
            self._warn(f"cannot run the command: {self.tree.error}")
        told = status if self.tree.status_known else _status_in_last_words(worker)
        # With no exit reporter to say who sent it, a stop is the likelier cause, and must not be cut short.
        self.tree.signalled |= self.tree.found_by_group and told in _STOP_STATUSES
        killed = told in (-signal.SIGKILL, 128 + signal.SIGKILL)
        evidence = self._oom.evidence(worker.pid if worker else self.tree.pid) if killed else ""
        self.exit = Exit(status=told or 0, status_unknown=told is None, out_of_memory=evidence)
        caught_at, number = max((each.caught for each in self._attachments), default=(0.0, 0))
        self.exit.caught_signal = number if self._clock.now() - caught_at <= _SIGNAL_EXPLAINS_EXIT_S else 0
        self._on_news(self)

    async def _parse_dump(self, worker: Attachment) -> None:
        text = worker.dump.decode(errors="replace")
        try:
            self._dump = await asyncio.wait_for(asyncio.to_thread(dumps.parse, text, with_source=True), _DUMP_S)
        except asyncio.TimeoutError:  # A slow disk, or a busy machine. The verdict may hang on these stacks.
            self._dump = dumps.parse(text, with_source=False)


def _status_in_last_words(worker: Attachment | None) -> int | None:
    if worker is None:
        return None
    if number := dumps.fatal_signal(worker.dump):
        return -number
    if worker.look and worker.look.ending.HasField("status"):
        return worker.look.ending.status
    return 1 if worker.look and worker.look.HasField("error") else None


def _has_own_numbering(attachment: Attachment) -> bool:
    return any(spot.cause == BlindSpot.OWN_NUMBERING for spot in attachment.blind_spots)


def _has_had_group(attachment: Attachment) -> bool:
    had_one = attachment.look is not None and bool(attachment.look.groups)
    return had_one or attachment.heartbeat.phase in (Heartbeat.TRAINING, Heartbeat.DESTROYED)
