"""When a job writes its kept state to --keep-dir, and which node writes what. One order is under way at a time.

Training never waits for a write. Between attempts the job does, for a bounded time, if its memory is about to be lost.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from nccl_supervisor.proto import timeouts
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from nccl_supervisor.proto.v1.keep_dir_pb2 import DiskAnswer, DiskOrder
from nccl_supervisor.proto.v1.keeping_pb2 import Holding, KeepOrder, Snapshot, WrittenStep
from nccl_supervisor.supervisor.core.job import plans
from nccl_supervisor.supervisor.core.job.lifecycle import Lifecycle
from nccl_supervisor.supervisor.core.keeping import spoiled, stock
from nccl_supervisor.supervisor.core.keeping.stock import Kept
from nccl_supervisor.supervisor.core.wording import keep_dir as words
from nccl_supervisor.supervisor.core.wording.keeping import BANNED

_RETRY_S = 60.0
_LOADING_S = 600.0  # A script may load for long before it calls keep().
_UNHURRIED_S = 600.0  # Between attempts, unless a scheduler's grace time is running.
_LONGEST_WRITE_S = 3600.0  # A sync that hangs shows no other sign.


@dataclass
class _Task:
    """An order, and the nodes that have yet to answer it."""

    order: DiskOrder
    awaited: dict[str, str]  # Their names, by agent.
    began_at: float
    kept: Kept | None = None  # What is being written.
    writers: list[str] = field(default_factory=list)


class KeepDir:
    """The task under way, what was last written, and the folder's listing for this attempt."""

    def __init__(self, life: Lifecycle) -> None:
        self.written_step: int | None = None
        self.trouble = ""
        self.is_holding_up = False
        self._life = life
        self._task: _Task | None = None
        self._listing: tuple[int, list[WrittenStep]] = -1, []  # With its attempt.
        self._next_write_at: float | None = None
        self._written_snapshot = 0
        self._retired = DiskOrder.List()  # What the folder has last been told to retire.
        self._parent_id = 0  # Of the step in the folder from which training has gone on.
        self._last_write: tuple[int, Kept | None] = -1, None  # What the attempt of that number has left to write.
        self._hold_limit = math.inf, 0.0  # When it ends, and how long it is.
        self._may_be_unused = True  # Until the script calls keep(), or the log has said that it does not.

    @property
    def is_in_use(self) -> bool:
        return self._life.spec.HasField("keep_every_s")

    @property
    def listing(self) -> list[WrittenStep] | None:
        return self._listing[1] if self._listing[0] == self._life.attempt else None

    def needs(self, agent: str) -> bool:
        return self._task is not None and agent in (*self._task.awaited, *self._task.writers)

    def note_restore(self, order: KeepOrder) -> None:
        if order.from_keep_dir or not order.snapshot:
            self._parent_id = order.snapshot

    def step(self, now: float) -> None:
        """While an attempt runs."""
        life, keeping = self._life, self._life.keeping
        self.is_holding_up, self._hold_limit = False, (math.inf, 0.0)
        if not self.is_in_use or keeping is None:
            return
        self._check_task(now)
        self._tell_if_unused(is_due=life.journal.timeline.attempt_age_s(now) >= max(life.spec.keep_every_s, _LOADING_S))
        if keeping.agreement.needs_listing and self.listing is None:
            if not self._is_doing("list"):
                self._list(now)
        elif keeping.agreed and keeping.kept and self._task is None and keeping.last_wanted_at is None:
            if self._next_write_at is None:
                self._next_write_at = now + life.spec.keep_every_s
            if now >= self._next_write_at and keeping.kept.id != self._written_snapshot:
                self._write_while_training(now)

    def holds_up(self, next_world_size: Callable[[], int | None], now: float) -> bool:
        """Between attempts. `next_world_size` gives None if no attempt can follow now."""
        life = self._life
        if not self.is_in_use or life.keeping is None:
            return False
        self._check_task(now)
        self._tell_if_unused(is_due=life.state.plan.final)
        kept, must_retire = self._left_to_write(), self._to_retire() != self._retired
        if kept and (size := next_world_size()) and (size == kept.world_size or not kept.unshared_value):
            kept = None  # The next attempt can take it from memory.
        self.is_holding_up = bool(kept or must_retire or (self.is_holding_up and self._is_doing("discard")))
        if not self.is_holding_up:
            return False
        is_hurried = life.spec.escorted or any(node.leaving and node.leaving.signal for node in life.roster.connected)
        limit_s = max(life.spec.shutdown_timeout_s, timeouts.TOGETHER_S if is_hurried else _UNHURRIED_S)
        self._hold_limit = min(self._hold_limit, (now + limit_s, limit_s))
        if now > self._hold_limit[0]:
            self._give_up(now)
        elif must_retire and not self._is_doing("list", "commit"):
            self._list(now)
        elif kept and not self._is_doing("list", "commit") and not self._is_writing(kept):
            life.out.say(words.writing(kept.step, kept.size))
            self._write(kept, now)
        return self.is_holding_up

    def hear(self, agent: str, answer: DiskAnswer, now: float) -> None:
        task = self._task
        if task is None or answer.id != task.order.id or (name := task.awaited.pop(agent, None)) is None:
            return
        if answer.gave_way:
            self._task = None
        elif answer.trouble:
            self._fail(task, words.on_node(name, answer.trouble, several=len(self._life.roster.members) > 1), now)
        elif task.order.HasField("list"):
            self._take_listing(task, answer.steps)
            goes_on = task.order.list.retire and not plans.is_ending(self._life.state.plan)
            if answer.passed_over and self.is_holding_up and not goes_on:
                self._life.out.say(words.retired(answer.passed_over))
            elif answer.passed_over and self._life.attempt == 0 and not self.is_holding_up:
                self._life.out.say(words.not_resuming(answer.passed_over))
        elif task.order.HasField("discard"):
            self._task = None
        elif task.order.HasField("commit"):
            self._finish_write(task, now)
        elif not task.awaited:
            assert task.kept is not None
            ranks = [Snapshot(parts=task.kept.ranks[rank].parts) for rank in range(task.kept.world_size)]
            self._go_on(task, DiskOrder(commit=DiskOrder.Commit(ranks=ranks, parent_id=self._parent_id)), agent, name)

    def _tell_if_unused(self, *, is_due: bool) -> None:
        """At the time of the first write, or at the job's end."""
        life = self._life
        if (life.keeping and life.keeping.is_in_use) or life.state.kept_past.HasField("reached_step"):
            self._may_be_unused = False
        elif self._may_be_unused and is_due and life.watch and not life.watch.observed.lost_at:
            self._may_be_unused = False
            life.out.say(words.UNUSED)

    # Orders

    def _to_retire(self) -> DiskOrder.List:
        past = self._life.state.kept_past
        ranges = (DiskOrder.Range(above=each.above, up_to=each.up_to, why=BANNED[each.why]) for each in past.spoiled)
        why = BANNED.get(past.ban, "") if past.retired_up_to > self._retired.retire_up_to else self._retired.why
        return DiskOrder.List(retire_up_to=past.retired_up_to, why=why, retire=ranges)

    def _list(self, now: float) -> None:
        life, order = self._life, DiskOrder(list=self._to_retire())
        self._task = _Task(order, {}, now)
        if node := min(life.roster.connected, key=lambda each: each.start is None, default=None):
            self._go_on(self._task, order, node.agent, node.name)
        else:
            self._take_listing(self._task, ())

    def _write_while_training(self, now: float) -> None:
        life = self._life
        assert life.keeping is not None
        kept = life.keeping.whole_job(life.sources().agents)
        if kept and kept.is_whole:
            self._write(kept, now)
        elif kept and kept.world_size in (0, life.keeping.world_size):
            self._next_write_at = now + life.spec.keep_every_s
            self._note_trouble(words.EARLIER_RELEASE)

    def _write(self, kept: Kept, now: float) -> None:
        life, shares = self._life, kept.share_out()
        assert life.keeping is not None
        order = DiskOrder(id=life.keeping.new_id(), launched_at=life.journal.timeline.started_at)
        order.step.id, order.step.step = order.id, kept.step
        self._task = _Task(order, {}, now, kept, list(shares))
        for agent, parts in shares.items():
            node = life.roster.nodes.get(agent)
            self._task.awaited[agent] = node.name if node else agent
            own = DiskOrder(write=DiskOrder.Write(parts=parts))
            own.MergeFrom(order)
            life.out.send([node] if node else [], pb.SupervisorMessage(disk=own))

    def _go_on(self, task: _Task, order: DiskOrder, agent: str, name: str) -> None:
        """With an order that one node carries out for all."""
        life = self._life
        assert life.keeping is not None
        order.id = life.keeping.new_id()
        order.step.CopyFrom(task.order.step)
        task.order, task.awaited, task.writers = order, {agent: name}, []
        life.out.send(filter(None, [life.roster.nodes.get(agent)]), pb.SupervisorMessage(disk=order))

    # What comes of them

    def _take_listing(self, task: _Task, steps: Iterable[WrittenStep]) -> None:
        life = self._life
        self._task, self._retired, steps = None, task.order.list, list(steps)
        self.written_step = steps[0].step if steps else None
        if life.live_watch and life.keeping:
            self._listing, life.live_watch.observed.keeping_changed = (life.state.attempt, steps), True
            life.keeping.new_id(above=max((step.id for step in steps), default=0))  # Its clock may have been ahead.

    def _finish_write(self, task: _Task, now: float) -> None:
        assert task.kept is not None
        if self.is_holding_up or self.trouble or not self._written_snapshot:
            self._life.out.say(words.wrote(task.kept.step, now - task.began_at))
        self._task, self.trouble, self._next_write_at = None, "", now + self._life.spec.keep_every_s
        self.written_step, self._written_snapshot, self._parent_id = task.kept.step, task.kept.id, task.order.step.id

    def _check_task(self, now: float) -> None:
        if (task := self._task) is None:
            return
        nodes, limit_s = self._life.roster.nodes, _LONGEST_WRITE_S if task.kept else timeouts.DISK_LISTING_S
        if gone := [name for agent, name in task.awaited.items() if agent not in nodes or nodes[agent].lost_at]:
            self._fail(task, words.lost(gone[0]), now)
        elif now - task.began_at > limit_s:
            self._fail(task, words.no_answer(limit_s), now)

    def _give_up(self, now: float) -> None:
        if self._task:
            self._fail(self._task, words.out_of_time(self._hold_limit[1], self._life.spec.shutdown_timeout_s), now)
        self._last_write, self._retired = (self._last_write[0], None), self._to_retire()
        self.is_holding_up = False

    def _fail(self, task: _Task, why: str, now: float) -> None:
        life, self._task = self._life, None
        if task.order.HasField("list"):
            self._take_listing(task, ())
            self._note_trouble(words.cannot_use(why))
        elif task.kept and not task.order.HasField("discard"):
            self._next_write_at = now + min(life.spec.keep_every_s, _RETRY_S)
            self._note_trouble(words.cannot_write(why), step=task.kept.step)
            if task.kept is self._last_write[1]:
                self._last_write = self._last_write[0], None
            # Where a manifest may be on its way, the files must stay.
            nodes = (node for node in life.roster.connected if node.agent in task.writers)
            if node := next(nodes, None):
                self._task = _Task(task.order, {}, now)
                self._go_on(self._task, DiskOrder(discard=DiskOrder.Discard()), node.agent, node.name)

    def _note_trouble(self, trouble: str, step: int | None = None) -> None:
        """While training, a trouble that lasts is told once."""
        if self.is_holding_up:
            self._life.out.say(words.at_the_end(trouble, step, self.written_step))
        elif trouble != self.trouble:
            self._life.out.say(words.while_training(trouble))
        self.trouble = trouble

    def _is_doing(self, *kinds: str) -> bool:
        return self._task is not None and self._task.order.WhichOneof("kind") in kinds

    def _is_writing(self, kept: Kept) -> bool:
        return self._task is not None and self._task.kept is not None and self._task.kept.id == kept.id

    def _left_to_write(self) -> Kept | None:
        life, past = self._life, self._life.state.kept_past
        if self._last_write[0] != life.attempt:
            nodes = life.kept_by_node().items()
            holdings: Iterable[tuple[str, Holding]] = ((agent, each) for agent, own in nodes for each in own.holdings)
            whole = (each for each in stock.gather(holdings) if each.is_whole and not spoiled.why_is(past, each.id))
            self._last_write = life.state.attempt, next(whole, None)
        kept = self._last_write[1]
        written = 0 if spoiled.why_is(past, self._parent_id) else self._written_snapshot
        is_wanted = kept and kept.id > max(written, past.retired_up_to, past.superseded_below - 1)
        return kept if is_wanted else None
