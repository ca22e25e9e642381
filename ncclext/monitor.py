"""The one thread that we add to a worker. It polls, answers the agent, and fences and aborts when told to."""

from __future__ import annotations

import _thread
import contextlib
import os
import signal
import threading
import time

from nccl_supervisor.ncclext import c10d
from nccl_supervisor.ncclext.channel import Channel
from nccl_supervisor.ncclext.ending import ScriptEnd
from nccl_supervisor.ncclext.fence import Fence
from nccl_supervisor.ncclext.messages import DUMP_SIGNAL, AgentMessage, Heartbeat, LookRequest, clip
from nccl_supervisor.ncclext.observer import Observer

POLL_S = 0.1
HEARTBEAT_S = 0.5
_POLL_WHILE_SAVING_S = 0.01
_LAST_WORDS_S = 3.0
_LAST_WORDS: LookRequest = {"id": 0, "deep": True, "evidence": True, "locate": False}
_FAULT_SIGNALS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}


class Monitor:
    def __init__(self, channel: Channel, rank: int, world_size: int) -> None:
        """Must run on the main thread."""
        self.channel = channel
        self._warned: set[str] = set()
        self._torch = c10d.Torch(rank, world_size, self._warn)
        self.end = ScriptEnd(self._torch, channel.wake)
        self._observer = Observer(self._torch, self.end)
        self._fence = Fence()
        self._running = threading.Lock()
        self._fence_by: float | None = None
        self._fenced = False
        self._closing = False
        self._last_words_on: object = (False, False)
        self._sent: object = None
        self._heartbeat_due = 0.0

    def start(self) -> None:
        self.end.install()
        # The thread inherits this mask. A script that blocks signals to wait for them must not lose one to us.
        previous = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - {DUMP_SIGNAL, *_FAULT_SIGNALS})
        try:
            self._running.acquire()
            # Not a threading.Thread: a script that joins every thread it can list would wait for ours for ever.
            _thread.start_new_thread(self._run, ())
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, previous)

    def close(self) -> None:
        """Have the last words sent, and join the thread before the interpreter takes torch apart."""
        self.end.note_end()
        self._closing = True
        self.channel.wake()
        if self._running.acquire(timeout=_LAST_WORDS_S):
            self._running.release()

    def _run(self) -> None:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{threading.get_native_id()}/comm", "w") as name:
            name.write("nccl-supervisor")
        try:
            self.channel.send({"thread_id": threading.get_native_id()})
            self._serve()
        except EOFError:
            pass
        except Exception as error:
            self._warn(f"stopped watching after an error of our own; training goes on: {error!r}")
        if self._fenced:
            os.kill(os.getpid(), signal.SIGKILL)  # Nobody is left to do it, and no thread can go on.
        self.channel.close()
        self._running.release()

    def _serve(self) -> None:
        while True:
            messages = self.channel.receive(POLL_S if self._fence_by is None else _POLL_WHILE_SAVING_S)
            closing = self._closing
            if not self._fenced:
                self._observer.poll()
                self._report(closing)
            for message in messages:
                self._obey(message)
            if self._fence_by is not None:
                self._fence_unless_saving(self._fence_by)
            if closing and not self._fenced:
                break
        while self.channel.backed_up:
            self.channel.receive(POLL_S)

    def _report(self, closing: bool) -> None:
        heartbeat = self._observer.heartbeat()
        reason = (self.end.ended, self.end.error is not None)
        if closing or reason != self._last_words_on:
            self._last_words_on = reason
            self.channel.send({"heartbeat": heartbeat, "look": self._observer.look(_LAST_WORDS)})
        elif (_news(heartbeat) != self._sent or time.monotonic() >= self._heartbeat_due) and not self.channel.backed_up:
            self._sent, self._heartbeat_due = _news(heartbeat), time.monotonic() + HEARTBEAT_S - POLL_S / 2
            self.channel.send({"heartbeat": heartbeat})

    def _obey(self, message: AgentMessage) -> None:
        if "look" in message and not self._fenced:
            look = self._observer.look(message["look"])
            self.channel.send({"heartbeat": self._observer.heartbeat(), "look": look})
        elif "fence_within_s" in message and not self._fenced:
            self._fence_by = time.monotonic() + message["fence_within_s"]
        elif "abort" in message and self._fenced:
            self.channel.send({"aborted": self._torch.abort()})

    def _fence_unless_saving(self, deadline: float) -> None:
        saving = self._observer.is_saving()
        if not saving or time.monotonic() >= deadline:
            self._fence_by, self._fenced = None, True
            # Aborting a Gloo group does nothing.
            self.channel.send(
                {"fenced": self._fence.close() and not saving and "nccl" in self._observer.groups.backends}
            )

    def _warn(self, text: str) -> None:
        subject = text.partition(":")[0]
        if subject not in self._warned:
            self._warned.add(subject)
            self.channel.send({"warning": clip(text, 500)})


def _news(heartbeat: Heartbeat) -> object:
    """What the agent hears of at once when it changes."""
    return heartbeat["phase"], heartbeat["seems_waiting"], heartbeat["watchdog_error"], heartbeat["collectives"] > 0
