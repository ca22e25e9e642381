"""`keep()`, `load_kept()` and what they return. Every worker loads this file, so only a call imports torch."""

from __future__ import annotations

import contextlib
import operator
import os
import time
from typing import TYPE_CHECKING, Any, SupportsFloat, SupportsIndex

from nccl_supervisor.ncclext.runtime import current
from nccl_supervisor.ncclext.shared import steps

if TYPE_CHECKING:
    from nccl_supervisor.ncclext.keep.keeper import Keeper
    from nccl_supervisor.ncclext.keep.state import State

_MAX_STEP = 1 << 53

_has_been_called = False


class Kept:
    """The script's count of whole steps, and its way to say that another one is."""

    def __init__(self, state: State, keeper: Keeper | None, restored_step: int | None, resized: bool = False) -> None:
        self._state = state
        self._keeper = keeper
        self._restored = restored_step is not None
        self._resized = resized
        self._step = restored_step or 0
        self._committed = restored_step

    @property
    def restored(self) -> bool:
        """True if the objects now hold an earlier attempt's state. The same on every rank."""
        return self._restored

    @property
    def resized(self) -> bool:
        """True if that state was kept by another number of ranks. What was a rank's own has then not been restored."""
        return self._resized

    @property
    def step(self) -> int:
        """The steps committed so far. A script that loads a checkpoint of its own sets it."""
        return self._step

    @step.setter
    def step(self, step: SupportsIndex) -> None:
        if not hasattr(step, "__index__") or not 0 <= operator.index(step) < _MAX_STEP:
            raise ValueError(f"kept.step must be a whole number, 0 or more, not {step!r}")
        self._step = operator.index(step)

    def commit(self, *, resumable: bool = True, loss: SupportsFloat | None = None) -> None:
        """The step is whole: the optimizer, the scheduler and all counters are updated. Adds 1 to `step`.

        With `resumable=False` the step is counted, but no restart will begin from it. Give it alike on every rank.

        `loss` is this rank's own, as a tensor or a number. If the weights stop being finite, it tells at which step and
        on which rank that began. It is read without a sync with the GPU.
        """
        if loss is not None:
            from nccl_supervisor.ncclext.keep.losses import check_type

            check_type(loss)
        began_at, committed = self._step, self._committed
        self._step = self._committed = began_at + 1
        self._state.settle()
        if (keeper := self._keeper) is None:
            return
        if committed is None:
            keeper.note_first_step(began_at)
        elif committed != began_at:
            keeper.note_jump()
        steps.commit_times.append(time.monotonic())
        keeper.count(self._step, steps.mean_step_s())
        if loss is not None:
            keeper.note_loss(self._step, loss)
        if resumable:
            keeper.take_if_due(self._state, self._step)


class KeptState(dict[str, Any]):
    """The state of each value that a script gave to `keep()`, by its name."""

    step: int  # The steps that had been committed.


def load_kept(folder: str | os.PathLike[str], *, rank: int = 0) -> KeptState:
    """The furthest step in a --keep-dir, on the CPU, with sharded tensors made whole. It needs no process group.

    What differs from rank to rank and is no DTensor is that of `rank`. A damaged step is passed over with a warning.
    Raises FileNotFoundError if the folder holds no step, and ValueError if none can be read.
    """
    from nccl_supervisor.ncclext.keep import whole

    step, states = whole.load_furthest(folder, rank)
    loaded = KeptState(states)
    loaded.step = step
    return loaded


def keep(**values: object) -> Kept:
    """Have the agent hold these values, so that a restart loses a step or so. If it holds some already, restore them.

    Every rank calls this once, after it has built its objects and its process group, and calls `commit()` on the result
    after each step. A value is anything with `state_dict` and `load_state_dict`, a tensor, a generator, or a dict of
    plain values. The global random generators are kept too. A value that cannot be kept raises TypeError.

    Without an agent, nothing is restored and `commit()` only counts.
    """
    global _has_been_called
    from nccl_supervisor.ncclext.keep import agreement, link
    from nccl_supervisor.ncclext.keep.keeper import Keeper
    from nccl_supervisor.ncclext.keep.state import State, without_collector

    state = State(values)
    live = state.read_checked()
    is_first, _has_been_called, monitor = not _has_been_called, True, current.monitor
    if monitor is None or not monitor.speaks_for_rank:
        return Kept(state, None, None)
    if not is_first:
        monitor.channel.send({"warning": "keep() was called again. Only the values of its first call are kept."})
        return Kept(state, None, None)
    if monitor.has_place:
        link.await_version(monitor.channel)
    connected = None
    if link.can_keep(monitor.channel):
        with contextlib.suppress(OSError, EOFError):
            connected = link.Link(monitor.channel)
    elif monitor.channel.connected:
        monitor.channel.send({"warning": "keep() keeps nothing, since the agent is of an earlier release. Upgrade it."})
    with without_collector():
        status, loaded = agreement.agree(connected, state, live) if connected else agreement.Outcome({})
    keeper = Keeper(monitor, connected, status, state.world_size)
    keeper.count(status.get("first_step", 0), 0.0)
    keeper.start(to_free=loaded)
    state.guard_optimizers()
    return Kept(state, keeper, status.get("first_step"), status.get("resized", False))
