"""The thread that we add to every worker. It polls, answers the agent, and fences and aborts when told to.

Agents tell this thread in a stack dump by the path of this file, so it must not move.
"""

from __future__ import annotations

import contextlib
import os
import signal
import threading
import time
from collections.abc import Callable
from typing import TYPE_CHECKING

from nccl_supervisor.ncclext.backends import c10d
from nccl_supervisor.ncclext.checks.checker import Checker
from nccl_supervisor.ncclext.observe import errors, links
from nccl_supervisor.ncclext.observe.ending import ScriptEnd
from nccl_supervisor.ncclext.observe.observer import Observer
from nccl_supervisor.ncclext.observe.pending_save import SaveTracker
from nccl_supervisor.ncclext.observe.saves import SaveWatch
from nccl_supervisor.ncclext.runtime import current, outlets, poll_schedule, save_gate, threads
from nccl_supervisor.ncclext.runtime.abort import abort
from nccl_supervisor.ncclext.runtime.channel import Channel, ClosedError
from nccl_supervisor.ncclext.runtime.fence import Fence
from nccl_supervisor.ncclext.runtime.lineage import Lineage
from nccl_supervisor.ncclext.shared import messages, procfs
from nccl_supervisor.ncclext.shared.messages import (
    AgentMessage,
    Digest,
    Heartbeat,
    Hello,
    LookRequest,
    PendingSave,
    WorkerMessage,
    clip,
)
from nccl_supervisor.ncclext.shared.timeouts import POLL_S

if TYPE_CHECKING:
    from nccl_supervisor.ncclext.standby.recipe import RecipeRecorder

_POLL_WHILE_SAVING_S = 0.01
_LAST_WORDS_S = 3.0
_LAST_WORDS: LookRequest = {"id": 0, "deep": True, "evidence": True, "locate": False}
_STARTS_ITS_OWN_RANKS = (
    "it has started ranks of its own, which are not watched and keep no state. For those, run the script as: "
    "supervisor agent --max-restarts=N -- python SCRIPT"
)


class Monitor:
    """Our thread, with its channel, its observer and its fence, and what it has told the agent so far."""

    def __init__(
        self,
        channel: Channel,
        place: tuple[int, int] | None,
        *,
        introduce: Callable[[tuple[int, int]], Hello] | None = None,
        recorder: RecipeRecorder | None = None,
        lineage: Lineage | None = None,
    ) -> None:
        """Must run on the main thread.

        `place` is the rank and the world's size, or None to take them from the first group. With `introduce`, the
        monitor connects by itself, and again whenever the agent has been away.
        """
        self.channel = channel
        self._introduce = introduce
        self._recorder = recorder
        self._lineage = lineage
        self._pid = os.getpid()
        self._warned: set[str] = set()
        self._torch = c10d.Torch(place, self._warn)
        self.end = ScriptEnd(self._torch, channel.wake, self.close)
        self._observer = Observer(self._torch, self.end)
        self._saves = SaveWatch(channel.wake)
        self._checker = Checker(self._torch, self._observer.groups)
        self._fence = Fence()
        save_gate.install()
        self._pending_save = SaveTracker(self._observer.is_blocked_on_peers, self._note_end_of_save)
        self._save_is_awaited = False
        self._save_sent: object = None
        self._running = threading.Lock()
        self._fence_by: float | None = None
        self._fenced = False
        self._closing = False
        self._last_words_on: object = (False, False)
        self._sent: object = None
        self._last_beat = 0
        self._blind_spots_sent: object = []

    @property
    def place(self) -> tuple[int, int] | None:
        return self._torch.place

    @property
    def has_place(self) -> bool:
        """It connects only once it knows its rank, at the poll after the first group is made."""
        return self.place is not None or c10d.has_default_group()

    @property
    def has_had_group(self) -> bool:
        return self._observer.groups.ever_created or self._torch.own_numbering

    @property
    def speaks_for_rank(self) -> bool:
        """Not a rank's helper, and not one of several ranks that a rank has started."""
        if not (self._lineage and self._lineage.is_below_another):
            return True
        is_heard = self.channel.connected or self._lineage.may_speak_for_rank()
        return is_heard and c10d.place_in_default_group() in (None, self.place)

    @property
    def fenced(self) -> bool:
        """True from before any abort."""
        return self._fenced

    def start(self) -> None:
        self.end.install()
        self._running.acquire()
        threads.start(self._run)

    def close(self) -> None:
        """Have the last words sent, and join the thread before the interpreter takes torch apart."""
        if os.getpid() != self._pid:
            return
        self.end.note_end()
        self._closing = True
        self.channel.wake()
        if self._running.acquire(timeout=_LAST_WORDS_S):
            self._running.release()
        self._torch.release()

    def announce_pause(self) -> None:
        self.channel.send({"pause_s": current.pause_left_s()})

    def note_abandoned(self, error: Exception) -> None:
        """The exception has left `process_group()`."""
        self.end.abandoned = errors.describe(error)

    def _run(self) -> None:
        try:
            self._greet()
            self._serve()
        except (EOFError, ClosedError):
            pass
        except Exception as error:
            self._warn(f"stopped watching after an error of our own; training goes on: {error!r}")
        if self._fenced:
            os.kill(os.getpid(), signal.SIGKILL)  # Nobody is left to do it, and no thread can go on.
        outlets.signals().take_back()
        self.channel.close()
        self._running.release()

    def _serve(self) -> None:
        while True:
            is_urgent = self._save_is_awaited and not self._fenced
            orders = self._receive(_POLL_WHILE_SAVING_S if is_urgent else poll_schedule.until_next_poll_s(time.time()))
            closing = self._closing
            if not self._fenced:
                self._observer.poll()
                if self._lineage:
                    self._lineage.poll()
                    if not self.channel.connected and self._lineage.is_a_helper:
                        break  # It was started before its rank had a group.
                if self._recorder and not self.has_had_group:
                    self._recorder.import_times.sample()
                if self.channel.connected or self._connect():
                    self._report_save(at_once=closing)
                    self._report(closing)
                    self._send_digests([] if self.end.ended or self.end.error else self._checker.poll())
            for order in orders:
                self._obey(order)
            if self._fence_by is not None:
                self._fence_unless_saving(self._fence_by)
            if closing and not self._fenced:
                break
        while self.channel.backed_up:
            self.channel.receive(POLL_S)

    def _receive(self, timeout_s: float) -> list[AgentMessage]:
        try:
            return self.channel.receive(timeout_s)
        except EOFError:
            if self._introduce is None or self._fenced:
                raise
            self._fence_by, self._save_is_awaited = None, False
            self.channel.disconnect()
            return []

    def _connect(self) -> bool:
        if self._introduce and self.place and (self._lineage is None or self._lineage.may_speak_for_rank()):
            with contextlib.suppress(OSError):
                self.channel.connect(self._introduce(self.place))
                self._greet()
        return self.channel.connected

    def _greet(self) -> None:
        self._sent, self._last_words_on, self._blind_spots_sent = None, (False, False), []
        self._saves.is_told = False
        self._save_sent = None
        self.channel.send({"thread_id": threading.get_native_id(), "pause_s": current.pause_left_s()})

    def _report(self, closing: bool) -> None:
        heartbeat, beat = self._observer.heartbeat(), poll_schedule.beat(time.time())
        if (blind_spots := self._observer.groups.blind_spots.found) != self._blind_spots_sent:
            self._blind_spots_sent = blind_spots
            self.channel.send({"blind_spots": blind_spots})
        if beat != self._last_beat:
            self._saves.look_at_main_thread()
        if not self.channel.backed_up and (saves := self._saves.news()):
            self.channel.send({"saves": saves})
        if self._torch.own_numbering and self._lineage and self._lineage.is_below_another:
            self._warn(_STARTS_ITS_OWN_RANKS)
        reason = (self.end.ended, self.end.error is not None)
        if closing or reason != self._last_words_on:
            self._last_words_on = reason
            self._answer(_LAST_WORDS)
        elif (_news(heartbeat) != self._sent or beat != self._last_beat) and not self.channel.backed_up:
            self._sent, self._last_beat = _news(heartbeat), beat
            self.channel.send({"heartbeat": heartbeat})
            if self._recorder and heartbeat["collectives"] and (recipe := self._recorder.news()):
                self.channel.send({"recipe": recipe})

    def _has_ended_well(self) -> bool:
        return self.end.ended and self.end.error is None and not (self.end.exit and self.end.exit.status)

    def _send_digests(self, digests: list[Digest]) -> None:
        if digests:
            self.channel.send({"checks": {"digests": digests}})

    def _report_save(self, *, at_once: bool = False) -> None:
        """A save moves from line to line, which alone is no news."""
        if not self._pending_save.poll(is_awaited=self._save_is_awaited and not self._closing) and not at_once:
            return
        save = self._pending_save.pending
        news = save and (save["state"], save["path"], save["in_background"], poll_schedule.beat(time.time()))
        if at_once or news != self._save_sent:
            self._save_sent = news
            self.channel.send({"pending_save": save})

    def _note_end_of_save(self, failed: PendingSave | None) -> None:
        if os.getpid() == self._pid:  # A fork drops the frames of all other threads.
            self._save_sent = ()
            self.channel.send({"failed_save": failed} if failed else {"save_returned": True})

    def _answer(self, request: LookRequest) -> None:
        look = self._observer.look(request)
        if request["evidence"]:
            self._send_digests(self._checker.last_digests(ended_well=self._has_ended_well()))
        if request["evidence"] and (dump := self._observer.groups.dump()):
            self.channel.send({"recorder": dump})
        message: WorkerMessage = {"heartbeat": self._observer.heartbeat(), "look": look}
        if self._observer.groups.on_gpu:
            message["links"] = links.describe()
        self.channel.send(message)

    def _obey(self, order: AgentMessage) -> None:
        if "die" in order:
            os.kill(os.getpid(), signal.SIGKILL)
        elif self._fenced:
            if "abort" in order:
                abort(self._torch, lambda aborted: self.channel.send({"aborted": aborted}))
        elif "look" in order:
            if "measure" in order:
                with contextlib.suppress(OSError):
                    self.channel.send({"usage": procfs.own_usage()})
            self._answer(order["look"])
        elif "question" in order:
            self.channel.send({"checks": self._checker.answer(order["question"])})
        elif "fence_within_s" in order:
            self._fence_by, self._save_is_awaited = time.monotonic() + order["fence_within_s"], True
            self._report_save(at_once=True)
        elif "tell_of_saves" in order:
            self._save_is_awaited = True
            self._report_save(at_once=True)
        elif "hold_saves" in order:
            save_gate.close()
        elif "give_up_save" in order and self._fence_by is not None:
            self._fence_by = time.monotonic()

    def _fence_unless_saving(self, deadline: float) -> None:
        save = self._pending_save.pending
        if save is None or time.monotonic() >= deadline:
            # A restart without a fault has asked for no evidence, and would resume from what has not been compared.
            self._send_digests(self._checker.last_digests(ended_well=False))
            self._fence_by, self._fenced = None, True
            writes = save is not None and save["state"] != "WAITS_FOR_PEERS"
            self.channel.send({"fenced": self._fence.close() and not writes and self._observer.groups.can_abort})
        elif save["in_background"]:
            save_gate.close()

    def _warn(self, text: str) -> None:
        subject = text.partition(":")[0]
        if subject not in self._warned:
            self._warned.add(subject)
            self.channel.send({"warning": clip(text, 500)})


def _news(beat: Heartbeat) -> object:
    return messages.news(beat["phase"], beat["seems_waiting"], beat["watchdog_error"], beat["collectives"])
