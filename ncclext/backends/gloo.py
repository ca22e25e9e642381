"""Gloo. Its calls block, it has no watchdog, and aborting it does nothing."""

from __future__ import annotations

import functools
import time
import weakref
from typing import Any

from nccl_supervisor.ncclext.backends.base import Backend, GroupInfo, GroupState
from nccl_supervisor.ncclext.backends.entries import Entry, Unit, by_group, is_finished, retire_overtaken
from nccl_supervisor.ncclext.backends.recorder import FlightRecorder, is_fed_by_hooks, native_module
from nccl_supervisor.ncclext.shared import frames

_FLUSH_POLL_S = 0.05
_COUNTED_AFTER_S = 0.25  # The hooks record a call just before Gloo counts it.
_REFUSED_IF_OVERTAKEN_BY = 8


class Gloo(Backend):
    """The adapter for Gloo: its recorder, which groups have been used, and how many calls each has refused.

    Where hooks feed the recorder, it holds sends and receives too, and never retires a call that has failed.
    """

    kind = "gloo"
    recorder: FlightRecorder

    def __init__(self) -> None:
        self.recorder = FlightRecorder(
            "gloo",
            lambda *what: native_module()._dump_fr_trace_json(*what),
            lambda stacks: native_module()._dump_fr_trace(True, stacks, False),
        )
        self._refused: weakref.WeakKeyDictionary[GroupInfo, int] = weakref.WeakKeyDictionary()
        self._overtaken: weakref.WeakKeyDictionary[GroupInfo, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._used: weakref.WeakSet[GroupInfo] = weakref.WeakSet()

    @functools.cached_property
    def fed_by_hooks(self) -> bool:
        return is_fed_by_hooks("gloo")

    def serves(self, native: Any) -> bool:
        return hasattr(native, "create_device") and native.name() == "gloo"

    def state(self, info: GroupInfo, native: Any) -> GroupState:
        number = native._get_sequence_number_for_group()
        # `monitored_barrier` leaves no entry. It counts its sends and its receives, so it makes the number odd only
        # while it runs. The second read shows that none has ended since the first.
        may_be_used = number > 1 and number % 2 == 1 and info not in self._used
        if may_be_used and not _in_monitored_barrier() and native._get_sequence_number_for_group() == number:
            self._used.add(info)
        return GroupState(info, number, native.options._timeout.total_seconds(), "")

    @property
    def records_every_call(self) -> bool:
        return self.fed_by_hooks

    def has_been_used(self, state: GroupState) -> bool:
        return state.info in self._used

    def accepted(self, state: GroupState, entries: Unit, *, live: bool) -> Unit:
        """The hooks number a refused call too. If only this rank made one, its numbers would stay ahead for good."""
        if not entries or not self.fed_by_hooks:
            return entries
        uncounted = max(entries[-1]["op_id"] + 1 - state.sequence_number, 0)
        count = self._refused.get(state.info, 0)
        if not uncounted and not count:
            return entries
        finished = [index for index, entry in enumerate(entries) if not entry["is_p2p"] and not _is_open(entry)]
        overtaken = entries[: max(finished, default=0)]
        if not live:  # Its sequence number is that of our last poll, so `uncounted` is only an upper limit.
            count = max(count, min(uncounted, sum(map(_is_open, overtaken))))
        elif time.time() - entries[-1]["time_created_ns"] / 1e9 >= _COUNTED_AFTER_S:
            count = self._refused[state.info] = uncounted
        if not count:
            return entries
        # Once the recorder has lost the first calls, the refused ones may be among those.
        suspects = overtaken if entries[0]["op_id"] else entries
        refused = [entry["op_id"] for entry in suspects if _is_open(entry)][:count]
        return [
            {
                **entry,
                "collective_seq_id": entry["collective_seq_id"] - count + sum(op > entry["op_id"] for op in refused),
            }
            for entry in entries
            if entry["op_id"] not in refused
        ]

    def since_last_refusal(self, info: GroupInfo, entries: Unit) -> tuple[int, Unit]:
        """A slow call that passes for a refused one only keeps this rank from being compared."""
        if not self.fed_by_hooks:
            return 0, entries
        count, last_id = self._overtaken.get(info, (0, -1))
        calls = [entry for entry in entries if entry["op_id"] > last_id and not entry["is_p2p"]]
        finished_later, since = sum(not _is_open(entry) for entry in calls), []
        for entry in calls:
            finished_later -= not _is_open(entry)
            if not _is_open(entry) or not finished_later:
                since.append(entry)
            elif finished_later >= _REFUSED_IF_OVERTAKEN_BY:
                count, since = count + 1, []
                self._overtaken[info] = count, entry["op_id"]
            else:
                break
        return count, since

    def units(self, info: GroupInfo | None, entries: Unit) -> list[Unit]:
        units = super().units(info, entries)
        if self.fed_by_hooks:
            # Gloo runs two collectives at a time, so one that was overtaken may be stuck. But not if the script has
            # gone on to wait in yet another.
            collectives = [unit for unit in units if not unit[0]["is_p2p"]]
            if collectives and not is_finished(collectives[-1]):
                retire_overtaken(collectives)
        return units

    def awaits_handle(self, unit: Unit) -> bool:
        return bool(unit[0]["is_p2p"]) and not is_finished(unit)

    def flush(self, states: list[GroupState]) -> None:
        """Wait for these groups' async collectives. A destroy does that on NCCL, but not on Gloo."""
        deadline = time.monotonic() + max((state.timeout_s for state in states), default=0)
        while self._has_work(states) and time.monotonic() < deadline:
            time.sleep(_FLUSH_POLL_S)

    def _has_work(self, states: list[GroupState]) -> bool:
        recorded = by_group(self.recorder.entries())
        newest = [(state, found[max(found)]) for state in states if (found := recorded.get(state.info.name))]
        return any(_is_open(entry) for state, own in newest for entry in self.accepted(state, own, live=True))


def _in_monitored_barrier() -> bool:
    stacks = [frames.steps(frames.main_frame()), *frames.other_threads().values()]
    return any(step.code.co_name == "monitored_barrier" for stack in stacks for step in stack)


def _is_open(entry: Entry) -> bool:
    return not entry["is_p2p"] and not is_finished([entry])
