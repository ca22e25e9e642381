"""The thread that does all of keeping that a commit need not wait for: buffers, late copies, checks and messages."""

from __future__ import annotations

import atexit
import collections
import contextlib
import functools
import os
import socket
import statistics
import threading
import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from nccl_supervisor.ncclext.backends import c10d, cuda
from nccl_supervisor.ncclext.keep import cores, replicas
from nccl_supervisor.ncclext.keep.buffer import Buffer
from nccl_supervisor.ncclext.keep.link import Link, can_keep
from nccl_supervisor.ncclext.keep.losses import Losses
from nccl_supervisor.ncclext.keep.snapshot import Cost, NotFiniteError, PoisonError, Snapshot, VoidError
from nccl_supervisor.ncclext.keep.state import State, plain_mode
from nccl_supervisor.ncclext.keep.tree import UnkeepableError
from nccl_supervisor.ncclext.runtime import threads
from nccl_supervisor.ncclext.runtime.current import ScriptListener
from nccl_supervisor.ncclext.shared import memory, steps
from nccl_supervisor.ncclext.shared.keep_messages import KeepAnswer, NotFinite, Sealed, Status, Take, whole_blocks
from nccl_supervisor.ncclext.shared.messages import ParameterSum, clip
from nccl_supervisor.ncclext.shared.timeouts import LAST_COMMIT_S

_RECONNECT_S = 0.5
_JOIN_S = 10.0
_FAILURES_IN_A_ROW = 3
_COST_SAMPLES = 7
_LEAST_COST_SAMPLES = 3
_SPARE_SHARE = 0.01
_READ_LOSSES_EVERY_S = 1.0
# A script or its GradScaler may skip a step whose loss is not finite. After so many, it learns nothing any more.
_MOST_BAD_LOSSES = 50


class _Order(NamedTuple):
    """A snapshot to take, and where to."""

    take: Take
    buffer: Buffer
    is_over: threading.Event  # Another order has come since.


class Keeper:
    """The link, the two buffers, the order in hand, and what the agent has been told."""

    def __init__(self, monitor: ScriptListener, link: Link | None, status: Status, world_size: int) -> None:
        self._world_size = world_size
        self._monitor = monitor
        self._link = link
        self._status: Status = {**status, "stage": "PREPARING"}
        self._order: _Order | None = None
        self._order_is_over = threading.Event()
        self._must_measure = link is not None
        self._last_chance = 0  # The step of the last resumable commit.
        self._has_jumped = False
        self._is_busy = False  # From a commit until our thread is done with its snapshot.
        self._buffers: list[Buffer] = []
        self._held: dict[Buffer, tuple[int, Sequence[replicas.ReplicaSet]]] = {}  # With the snapshot's id.
        self._on_gpu = False
        self._failures = 0
        self._losses = Losses()
        self._losses_read_at = 0.0
        self._sealed_step = 0
        self._last_cost: Cost | None = None
        self._costs_s: collections.deque[float] = collections.deque(maxlen=_COST_SAMPLES)
        self._tasks: collections.deque[Callable[[], None]] = collections.deque()
        self._wake_read, self._wake_write = socket.socketpair()
        self._wake_write.setblocking(False)
        self._running = threading.Lock()
        self._closing = False
        self._pid = os.getpid()

    # On the script's thread

    def start(self, to_free: object) -> None:
        """To unmap the restored snapshot takes a while, so that is left to our thread."""
        self._tasks.append(lambda held=to_free: None)  # type: ignore[misc]
        steps.parameter_sums = self._parameter_sums
        self._running.acquire()
        atexit.register(self._close)
        os.register_at_fork(after_in_child=self._detach)
        threads.start(self._run)

    def note_first_step(self, step: int) -> None:
        self._hand_over(functools.partial(self._tell, {"first_step": step}))

    def count(self, step: int, step_s: float) -> None:
        if link := self._link:
            link.counter[0], link.counter[1] = step, step_s

    def note_loss(self, step: int, loss: object) -> None:
        if self._link and "not_finite" not in self._status:
            self._losses.note(step, loss)
            if self._losses.has_unread and (now := time.monotonic()) - self._losses_read_at >= _READ_LOSSES_EVERY_S:
                self._losses_read_at = now
                self._hand_over(self._read_losses)

    def note_jump(self) -> None:
        """The script has set its count. To another rank, the next order's step may have meant a moment before that."""
        self._has_jumped = True

    def take_if_due(self, state: State, step: int) -> None:
        """An order is for the first resumable commit at its step or after it."""
        order, earlier_chance, self._last_chance = self._order, self._last_chance, step
        is_due = order is not None and step >= order.take["step"]
        if self._is_busy and not is_due:
            return
        if order and (self._is_busy or self._has_jumped or earlier_chance >= order.take["step"]):
            self._order, self._has_jumped = None, False
            self._hand_over(functools.partial(self._tell, {"answered": order.take["id"], "late": True}))
        elif self._must_measure or is_due:
            self._order, self._must_measure = None, False
            take, buffer = (order.take | {"step": step}, order.buffer) if order else (None, None)
            try:
                task = functools.partial(self._complete, take, state.begin_snapshot(buffer, self._warn))
            except Exception as error:
                task = functools.partial(self._fail, take, _described(error))
            self._is_busy = True
            self._hand_over(task)
            if order and order.take.get("is_last"):  # Any further step would be done again by the next attempt.
                order.is_over.wait(LAST_COMMIT_S)

    def _hand_over(self, task: Callable[[], None]) -> None:
        self._tasks.append(task)
        with contextlib.suppress(OSError):
            self._wake_write.send(b".", socket.MSG_NOSIGNAL)

    def _warn(self, text: str) -> None:
        self._monitor.channel.send({"warning": clip(text, 500)})

    def _close(self) -> None:
        """A snapshot under way is finished: the script may be ending with an exception."""
        if os.getpid() == self._pid:
            self._closing = True
            self._hand_over(lambda: None)
            self._running.acquire(timeout=_JOIN_S)

    def _detach(self) -> None:
        if self._link:
            self._link.close()
        self._link, self._order, self._must_measure = None, None, False

    # On the monitor's thread

    def _parameter_sums(self, snapshot_id: int) -> list[ParameterSum]:
        """The supervisor orders no snapshot while it waits for these."""
        with plain_mode():
            held = ((buffer, sets) for buffer, (each, sets) in self._held.copy().items() if each == snapshot_id)
            return next((replicas.parameter_sums(sets, buffer) for buffer, sets in held), [])

    # On our own thread

    def _run(self) -> None:
        try:
            self._tell({})
            with plain_mode():
                while self._tasks or not self._closing:
                    self._serve_once()
        except Exception as error:
            self._turn_off(_described(error))
        finally:
            self._running.release()

    def _serve_once(self) -> None:
        if self._tasks:
            self._tasks.popleft()()
        elif self._link is None:
            self._reconnect()
        else:
            try:
                answer, files = self._link.receive(None, self._wake_read)
            except EOFError:
                self._link.close()
                self._link = None
                self._drop_buffers()
                return
            try:
                self._obey(answer, files)
            finally:
                for file in files:
                    os.close(file)

    def _reconnect(self) -> None:
        """A sidecar may start late, or again. What the last one held is gone."""
        with contextlib.suppress(TimeoutError):
            self._wake_read.settimeout(_RECONNECT_S)
            self._wake_read.recv(64)
        if can_keep(self._monitor.channel):
            with contextlib.suppress(OSError, EOFError):
                self._link = Link(self._monitor.channel)
                self._must_measure = self._status["stage"] != "OFF"
                self._tell({"stage": "PREPARING"} if self._must_measure else {})

    def _obey(self, answer: KeepAnswer, files: list[int]) -> None:
        if not answer:
            self._wake_read.recv(64)
            return
        self._end_order()
        if self._status["stage"] == "OFF":
            return
        if "take" in answer and answer["take"].get("is_last") and self._last_chance >= answer["take"]["step"]:
            # Not at the next commit, which never comes while other ranks stay in this one.
            self._tell({"answered": answer["take"]["id"], "late": True})
        elif "take" in answer and self._buffers:
            self._order = _Order(answer["take"], self._buffers[answer["take"]["buffer"]], self._order_is_over)
        elif "take" in answer:
            self._tell({"answered": answer["take"]["id"], "late": False})
        elif "room" in answer:
            self._prepare(files, answer["room"])
        elif "no_room" in answer:
            self._turn_off(answer["no_room"])
        elif "stop" in answer:
            self._turn_off("")

    def _end_order(self) -> None:
        self._order_is_over.set()
        self._order_is_over = threading.Event()

    def _prepare(self, files: list[int], size: int) -> None:
        buffers = [Buffer.of_file(file, size) for file in files]
        with cores.spread(size, beside_training=True):
            for buffer in buffers:
                buffer.touch(lambda: not self._closing)
                if self._on_gpu and not self._closing:
                    cuda.prepare_to_query_events()
                    buffer.pin()
        self._buffers = buffers
        self._tell({"stage": "READY"})

    def _complete(self, take: Take | None, snapshot: Snapshot) -> None:
        trouble = ""
        try:
            snapshot.await_copies()
            if take is None or snapshot.buffer is None or snapshot.size() > snapshot.buffer.size:
                self._ask_for_room(snapshot)
            else:
                checksum, parts = snapshot.finish(snapshot.buffer)
                sealed = Sealed(id=take["id"], step=take["step"], size=snapshot.size(), checksum=checksum)
                self._seal({**sealed, "world_size": self._world_size, "parts": parts}, snapshot)
                self._note_cost(snapshot.cost)
            self._failures = 0
        except VoidError:
            pass
        except PoisonError as error:
            trouble = str(error)
            if take and isinstance(error, NotFiniteError) and not self._has_failed_collective():
                self._losses.read(take["step"])
                self._note_not_finite(take["step"], error.name)
        except Exception as error:
            self._fail(take, _described(error))
            return
        self._answer(take, trouble)

    def _has_failed_collective(self) -> bool:
        """Once a collective is aborted, the copies that were queued behind it complete, and hold garbage."""
        return self._monitor.fenced or c10d.has_backend_error()

    def _seal(self, sealed: Sealed, snapshot: Snapshot) -> None:
        if self._has_failed_collective():
            raise PoisonError("a collective has failed")
        self._sealed_step = sealed["step"]
        steps.sealed.append(steps.SealedStep(sealed["id"], snapshot.begun_at))
        if snapshot.buffer:
            self._held[snapshot.buffer] = sealed["id"], snapshot.replica_sets
        if self._link:
            self._link.send({"sealed": {**sealed, "replica_sums": snapshot.replica_sums}})

    def _read_losses(self) -> None:
        self._losses.read()
        if self._losses.streak.length >= _MOST_BAD_LOSSES and not self._has_failed_collective():
            self._note_not_finite(self._losses.streak.last_step, "")

    def _note_not_finite(self, step: int, name: str) -> None:
        first, last, _ = self._losses.streak
        if name and (last <= self._sealed_step or first > step):  # It did the weights no harm, or came of them.
            first = last = 0
        if "not_finite" not in self._status:
            found = NotFinite(step=step, name=clip(name, 300), first_loss_step=first, last_loss_step=last)
            self._tell({"not_finite": found})

    def _ask_for_room(self, snapshot: Snapshot) -> None:
        self._drop_buffers()
        self._on_gpu, size = bool(snapshot.layout.gpus), snapshot.size()
        # Plain values grow, such as a list of losses, and each new size means pinning again.
        size += whole_blocks(max(int(size * _SPARE_SHARE), size - snapshot.layout.size))
        self._tell({"stage": "PREPARING"})
        if self._link:
            self._link.send({"wants": {"size": size, "free": memory.free_bytes()}})

    def _note_cost(self, cost: Cost) -> None:
        """One snapshot late, since the script's stream may not have come to its wait for this one yet."""
        if self._last_cost:
            self._costs_s.append(self._last_cost.total_s())
        self._last_cost = cost
        if len(self._costs_s) >= _LEAST_COST_SAMPLES:
            is_warm = len(self._costs_s) == _COST_SAMPLES  # The first snapshots cost more than later ones.
            self._status["cost_s"] = statistics.median_low(self._costs_s) if is_warm else min(self._costs_s)

    def _fail(self, take: Take | None, why: str) -> None:
        self._failures += 1
        self._must_measure = take is None
        self._answer(take, why)
        if self._failures >= _FAILURES_IN_A_ROW:
            self._turn_off(why)

    def _answer(self, take: Take | None, trouble: str) -> None:
        self._is_busy = False
        answered: Status = {"answered": take["id"], "late": False} if take else {}
        self._tell({**answered, "trouble": clip(trouble, 500)})

    def _turn_off(self, why: str) -> None:
        self._drop_buffers()
        self._tell({"stage": "OFF", "trouble": clip(why, 500)})

    def _drop_buffers(self) -> None:
        self._buffers, self._held, self._order, self._must_measure = [], {}, None, False
        self._end_order()

    def _tell(self, news: Status) -> None:
        self._status.update(news)
        if self._link:
            self._link.send({"status": self._status})


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, UnkeepableError) else f"a snapshot met {error!r}"
