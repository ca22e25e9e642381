"""ProcessGroupNCCL, which "nccl" means up to torch 2.14. It records for itself, with CUDA events."""

from __future__ import annotations

import _thread
import queue
from typing import Any

from nccl_supervisor.ncclext.backends import cuda
from nccl_supervisor.ncclext.backends.base import GroupInfo, GroupState, unfinished
from nccl_supervisor.ncclext.backends.entries import Unit, closes_batch, is_finished
from nccl_supervisor.ncclext.backends.nccl import Nccl
from nccl_supervisor.ncclext.backends.recorder import Counters, FlightRecorder, native_module


class OldNccl(Nccl):
    """The adapter for the old NCCL backend, with its recorder."""

    recorder: FlightRecorder

    def __init__(self) -> None:
        self.recorder = FlightRecorder("nccl", _as_json, _as_pickle)

    @staticmethod
    def is_built() -> bool:
        return hasattr(getattr(native_module(), "ProcessGroupNCCL", None), "uid")

    def serves(self, native: Any) -> bool:
        return hasattr(native, "uid") and native.name() == "nccl"

    def abort_together(self, groups: list[Any]) -> None:
        """Each on a thread of its own. Torch's abort leaves the calling thread, so one of NCCL's groups is no use."""
        failures: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()

        def abort(group: Any) -> None:
            try:
                failures.put(group.abort())
            except Exception as error:
                failures.put(error)

        for group in groups:
            _thread.start_new_thread(abort, (group,))
        for failure in filter(None, [failures.get() for _ in groups]):
            raise failure

    def in_collective(self, counters: Counters) -> bool:
        return unfinished(counters, "last_started_collective" if self._timing else "last_enqueued_collective") > 0

    def is_connecting(self, state: GroupState, counters: Counters) -> bool:
        return state.sequence_number == 1 and str(state.info.recorder_id) not in counters

    def issued(self, state: GroupState, recorded: int) -> int:
        return max(recorded, state.sequence_number)  # It counts collectives alone, and before it records them.

    def units(self, info: GroupInfo | None, entries: Unit) -> list[Unit]:
        """It records each part of a coalesced batch, and then the batch. The parts are never retired."""
        units: list[Unit] = []
        for entry in entries:
            unit = [entry]
            if closes_batch(entry):
                while units and _is_part(units[-1], unit):
                    unit.insert(0, units.pop()[0])
            units.append(unit)
        return units

    def refresh(self, groups: dict[GroupInfo, list[Unit]]) -> None:
        """The start of a send or receive moves no counter. Unfinished entries alone are cheap to read."""
        waiting = [unit[-1] for units in groups.values() for unit in units if not is_finished(unit)]
        if waiting and not self._blocking_wait:
            active = {entry["record_id"]: entry for entry in self.recorder.entries(only_active=True)}
            for entry in waiting:
                entry.update(active.get(entry["record_id"], {"state": "completed"}))

    def _is_queued(self, info: GroupInfo | None, unit: Unit) -> bool:
        return self._timing and unit[-1]["state"] == "scheduled"


def _as_json(entries: bool, only_active: bool) -> bytes:
    if entries:
        cuda.prepare_to_query_events()
    dumped: bytes = native_module()._dump_nccl_trace_json(entries, only_active)
    return dumped


def _as_pickle(stacks: bool) -> bytes:
    cuda.prepare_to_query_events()
    dumped: bytes = native_module()._dump_nccl_trace(True, stacks, False)
    return dumped


def _is_part(earlier: Unit, batch: Unit) -> bool:
    part, closing = earlier[0], batch[-1]
    same_number = all(part[key] == closing[key] for key in ("collective_seq_id", "p2p_seq_id"))
    return len(earlier) == 1 and not part["retired"] and same_number
