"""Follows a worker's process groups: cheap polls that show movement, and costly reads that show position."""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from nccl_supervisor.ncclext.backends import c10d, entries
from nccl_supervisor.ncclext.backends.base import Backend, GroupInfo, GroupState
from nccl_supervisor.ncclext.backends.entries import Entry, Unit
from nccl_supervisor.ncclext.backends.graphs import Graphs
from nccl_supervisor.ncclext.backends.recorder import Counters
from nccl_supervisor.ncclext.observe.blind_spots import BlindSpots
from nccl_supervisor.ncclext.shared import frames
from nccl_supervisor.ncclext.shared.messages import Call, Collective, Group, clip, rank_ranges

RECENT = 8
RECENT_WHEN_DEEP = 48
MAX_GROUPS = 1024
MAX_DUMPED_ENTRIES = 256
MAX_DUMP_BYTES = 256 << 10

# Reading entries holds the GIL, so it gets this share of the time, and may save up for a burst.
_READING_SHARE = 0.01
_READING_BURST_S = 1.5
# The recorder updates an entry a moment after the counters.
_SETTLED_S = 0.3

_Key = tuple[str, str]  # The backend's kind, and the group's name.


class Recorded(NamedTuple):
    """All that the recorder holds of one group."""

    group: Group
    info: GroupInfo
    numbering: str  # Another rank's numbers stand for the same collectives only if it has the same.
    units: list[Unit]


@dataclass
class _Record:
    """The newest group of one name."""

    backend: Backend
    creation: int
    created_at: float
    state: GroupState | None = None  # None if it came and went between two polls.
    live: bool = False
    units: list[Unit] = field(default_factory=list)
    issued: int = 0

    @property
    def info(self) -> GroupInfo | None:
        return self.state.info if self.state else None

    @property
    def members(self) -> list[int]:
        return self.state.info.members if self.state else []


class Groups:
    """A record of each group, the counters of the last poll, and the time that is left for reading entries."""

    def __init__(self, torch: c10d.Torch) -> None:
        self.blind_spots = BlindSpots(torch)
        self.graphs = Graphs()
        self.error_handling = ""
        self._torch = torch
        self._records: dict[_Key, _Record] = {}
        self._live: list[GroupState] = []
        self._counters: dict[Backend, Counters] = {}  # Of every backend that has a live group.
        self._last_entries: dict[Backend, list[Entry]] = {}  # As of the last read.
        self._marks: object = ([], {})
        self._replayed: list[int] = []  # What the groups that are in CUDA graphs have launched.
        self._moved_at = time.monotonic()
        self._read_marks: object = self._marks
        self._read_settled = True
        self._credit_s = _READING_BURST_S
        self._credit_at = time.monotonic()

    def poll(self) -> bool:
        """Whether any group has moved since the last poll."""
        self.graphs.listen()
        self._live = self._torch.groups()
        for record in self._records.values():
            record.live = False
        for state in self._live:
            self._note(state)
        backends = dict.fromkeys(state.info.backend for state in self._live)
        self._counters = {backend: backend.recorder.counters() if backend.recorder else {} for backend in backends}
        self.blind_spots.update(self._live, self._counters)
        marks = ([(state.info, state.sequence_number) for state in self._live], self._counters)
        replayed = [count for state in self._live if (count := self.graphs.launched(state)) is not None]
        moved, self._marks = marks != self._marks, marks
        has_replayed, self._replayed = replayed != self._replayed, replayed
        if moved:
            self._moved_at = time.monotonic()
            self._read_settled = False  # After a destroy the marks are again those of the start.
        return moved or has_replayed

    @property
    def exist(self) -> bool:
        return bool(self._live)

    @property
    def on_gpu(self) -> bool:
        return any(backend.on_gpu for backend in self._counters)

    @property
    def in_graphs(self) -> bool:
        return bool(self._replayed)

    @property
    def can_abort(self) -> bool:
        return any(backend.can_abort for backend in self._counters)

    @property
    def ever_created(self) -> bool:
        return bool(self._records)

    @property
    def count(self) -> int:
        """How many collectives have been issued. One that NCCL is still connecting for does not count yet."""
        issued = sum(record.state.sequence_number for record in self._records.values() if record.state)
        return issued - sum(map(self._connecting, self._live))

    @property
    def watchdog_error(self) -> str:
        return next((state.watchdog_error for state in self._live if state.watchdog_error), "")

    @property
    def in_collective(self) -> bool:
        """By the counters, which lag and mix sends with collectives: good for shares and hints, not for proof."""
        return any(backend.in_collective(counters) for backend, counters in self._counters.items())

    @property
    def fed_by_hooks(self) -> bool:
        return any(record.backend.fed_by_hooks for record in self._records.values())

    @property
    def counters_blind(self) -> bool:
        """The counters cannot show a wait: PyTorch does not keep them, or NCCL is still connecting."""
        unread = any(info.backend.on_gpu for info in self.blind_spots.groups)
        return unread or any(s.info.backend.counters_stand_still or self._connecting(s) for s in self._live)

    @property
    def known_idle(self) -> bool:
        """The last read still holds, and found nothing unfinished."""
        return self._is_read() and not self.counters_blind and not any(map(_unfinished, self._live_records))

    def shows_progress(self, name: str) -> bool:
        """Without a sequence number, a rank that is always seen in this group's calls could pass for stuck."""
        states = [state for state in self._live if state.info.name == name]
        return not states or any(state.info.backend.recorder or state.sequence_number for state in states)

    def handle_call(self) -> Call | None:
        """What a main thread that stands at a handle's `wait()` may wait for, apart from a recorded collective."""
        call: Call = {"kind": "HANDLE", "name": "a send or receive"}
        records = [record for record in self._live_records if record.state and not record.backend.on_gpu]
        for record in records:
            assert record.state is not None
            if not record.backend.records_every_call and record.state.sequence_number > record.issued:
                return call
        open_ones = [
            (record, unit) for record in records for unit in record.units if record.backend.awaits_handle(unit)
        ]
        if not open_ones:
            return None
        record, unit = open_ones[0]
        # A script may leave a send unattended for long. A receive it must wait for.
        senders = entries.peers(unit, record.members, "recv")
        if len(open_ones) == 1 and senders and not any(map(_unfinished, self._live_records)):
            return {"kind": "RECV", "name": "irecv", "group": unit[0]["process_group"][0], "peer": senders[0]}
        return call

    def read(self, *, rationed: bool) -> bool:
        """Bring the entries up to date. False if that was needed but the ration is used up."""
        # With no record yet, a group may have come and gone between two polls. Only the entries show that.
        if self._is_read() and self._records:
            for backend in self._counters:
                own = (record for record in self._live_records if record.backend is backend)
                backend.refresh({record.state.info: record.units for record in own if record.state})
            return True
        now = time.monotonic()
        self._credit_s = min(self._credit_s + (now - self._credit_at) * _READING_SHARE, _READING_BURST_S)
        self._credit_at = now
        if rationed and self._credit_s <= 0:
            return False
        started = time.thread_time()
        if self._torch.loaded and not self._torch.own_numbering:
            for backend in self._torch.backends:
                self._read_backend(backend)
        self._credit_s -= time.thread_time() - started
        self._read_marks, self._read_settled = self._marks, now - self._moved_at >= _SETTLED_S
        return True

    def read_whole(self) -> Iterator[Recorded]:
        """Apart from `read`, whose records keep only the last entries."""
        for backend in self._torch.backends if self._torch.loaded and not self._torch.own_numbering else ():
            records = {name: record for (_, name), record in self._records.items() if record.backend is backend}
            by_group = entries.by_group(backend.recorder.entries_to_compare() if records and backend.recorder else ())
            for name, record in records.items():
                if record.state and (own := _own_entries(record, by_group.get(name, {}))):
                    self._torch.arguments.add_to(own, name, record.members)
                    _count_creations(record, by_group[name], own)
                    # Ranks may yet count a name's groups differently, once a short-lived one has left the recorder.
                    recorder_id = own[0]["pg_id"] if record.creation > 1 else ""
                    refused, own = backend.since_last_refusal(record.state.info, own)
                    numbering, units = f"{recorder_id}/{refused}", backend.units(record.info, own)
                    yield Recorded(self._group(name, record), record.state.info, numbering, units)

    def locate(self) -> None:
        """Find the lines that issued NCCL's collectives. The main thread has long moved on from them."""
        for backend, recorded in self._last_entries.items():
            if recorded and backend.recorder and backend.on_gpu:
                stacks: dict[int, list[frames.Place]]
                stacks = self._torch.guarded("find where collectives were issued", backend.recorder.stacks, {})
                records = [record for record in self._records.values() if record.backend is backend and stacks]
                for entry in (unit[-1] for record in records for unit in record.units):
                    _add_stack(entry, stacks.get(entry["record_id"], []))

    def dump(self) -> str:
        """The end of NCCL's recorder, or else Gloo's, as JSON with the fields that torchfrtrace needs."""
        backend = max((each for each, kept in self._last_entries.items() if kept), key=_on_gpu, default=None)
        if backend is None or backend.recorder is None:
            return ""
        states = (record.state for record in self._records.values() if record.backend is backend)
        infos = {state.info.name: state.info for state in states if state}
        kept = [entry for entry in self._last_entries[backend] if entry["process_group"][0] in infos]
        while kept:
            used = (infos[name] for name in {entry["process_group"][0] for entry in kept})
            config = {
                info.name: {"name": info.name, "desc": info.description, "ranks": str(info.members)} for info in used
            }
            text = json.dumps({"version": backend.recorder.format_version, "pg_config": config, "entries": kept})
            if len(text) <= MAX_DUMP_BYTES:
                return text
            kept = kept[len(kept) // 2 + 1 :]
        return ""

    def groups(self) -> list[Group]:
        return [self._group(name, record) for (_, name), record in self._records.items()]

    def collectives(self, *, deep: bool, failed: bool) -> list[Collective]:
        """A send or receive that may be done without our knowing is left out, unless the script has `failed`."""
        chosen: list[tuple[Collective, bool]] = []
        recent = RECENT_WHEN_DEEP if deep else RECENT
        for (kind, name), record in self._records.items():
            backend = record.backend
            units = [unit for unit in record.units if failed or not backend.awaits_handle(unit)]
            unfinished = [] if backend.counters_stand_still else _unfinished(record)
            needed = {id(unit) for unit in unfinished[:2] + units[-1:]}
            for index, unit in enumerate(units):
                if id(unit) in needed or index >= len(units) - recent:
                    state = backend.progress(record.info, unit)
                    chosen.append(
                        (entries.collective(unit, record.members, backend=kind, state=state), id(unit) in needed)
                    )
            if record.live and record.state and self._connecting(record.state) and not record.units:
                chosen.append((_first_collective(kind, name), True))
        chosen.sort(key=lambda pair: pair[0]["issued_at"])
        return [found for index, (found, needed) in enumerate(chosen) if needed or index >= len(chosen) - recent]

    @property
    def _live_records(self) -> list[_Record]:
        return [record for record in self._records.values() if record.live]

    def _group(self, name: str, record: _Record) -> Group:
        group, launched = _group(name, record), self.graphs.launched(record.state) if record.state else None
        return group if launched is None else {**group, "launched": launched}

    def _note(self, state: GroupState) -> None:
        backend = state.info.backend
        record = self._records.get((backend.kind, state.info.name))
        if record is None or (record.state and record.state.info is not state.info):
            creation = record.creation + 1 if record else 1
            record = self._add(backend, state.info.name, creation=creation, created_at=time.time())
        self.error_handling = backend.error_handling or self.error_handling
        record.backend, record.state, record.live = backend, state, True

    def _add(self, backend: Backend, name: str, *, creation: int, created_at: float) -> _Record:
        self._records.pop((backend.kind, name), None)
        if len(self._records) >= MAX_GROUPS:
            dead = next((old for old, record in self._records.items() if not record.live), None)
            if dead:
                del self._records[dead]
        record = self._records[backend.kind, name] = _Record(backend, creation, created_at)
        return record

    def _connecting(self, state: GroupState) -> bool:
        backend = state.info.backend
        return state.info not in self.blind_spots.groups and backend.is_connecting(state, self._counters[backend])

    def _is_read(self) -> bool:
        return self._read_marks == self._marks and self._read_settled

    def _read_backend(self, backend: Backend) -> None:
        recorded = backend.recorder.entries() if backend.recorder else []
        self._last_entries[backend] = recorded[-MAX_DUMPED_ENTRIES:]
        by_group = entries.by_group(recorded)
        for name, creations in by_group.items():
            if name and (backend.kind, name) not in self._records:
                first = next(iter(creations.values()))[0]
                self._add(backend, name, creation=len(creations), created_at=first["time_created_ns"] / 1e9)
        for (_, name), record in self._records.items():
            if record.backend is backend:
                for own in by_group.get(name, {}).values():
                    self._torch.arguments.add_to(own, name, record.members)
                _update(record, by_group.get(name, {}))


def _on_gpu(backend: Backend) -> bool:
    return backend.on_gpu


def _unfinished(record: _Record) -> list[Unit]:
    return [unit for unit in record.units if not entries.is_finished(unit) and not record.backend.awaits_handle(unit)]


def _own_entries(record: _Record, creations: dict[int, list[Entry]]) -> list[Entry]:
    state = record.state
    own = creations[max(creations)] if creations else []
    if state and state.info.recorder_id is not None:
        return creations.get(state.info.recorder_id, [])
    if own and state and record.live and state.sequence_number == 0:
        # Entries under this name belong to an earlier group, unless the first call was recorded before it was counted.
        return own if own[0]["time_created_ns"] / 1e9 >= record.created_at else []
    return own


def _count_creations(record: _Record, creations: dict[int, list[Entry]], own: list[Entry]) -> None:
    """Polls miss a group that lives for less than one of them."""
    earlier = sum(not own or recorder_id < own[0]["pg_id"] for recorder_id in creations)
    record.creation = max(record.creation, earlier + 1)


def _update(record: _Record, creations: dict[int, list[Entry]]) -> None:
    state, own = record.state, _own_entries(record, creations)
    _count_creations(record, creations, own)
    own = record.backend.accepted(state, own, live=record.live) if state else own
    record.units = record.backend.units(record.info, own)
    window = record.units[-RECENT_WHEN_DEEP:]
    del record.units[-RECENT_WHEN_DEEP:]
    open_handles = [unit for unit in record.units if record.backend.awaits_handle(unit)]
    record.units = _unfinished(record)[:2] + open_handles[:2] + window
    # A group that others have pushed out of the recorder keeps its last number. Too high a one would hide a wait.
    record.issued = own[-1]["collective_seq_id"] if own else record.issued
    if state:
        record.issued = record.backend.issued(state, record.issued)


def _add_stack(entry: Entry, stack: list[frames.Place]) -> None:
    entry["frames"] = [{"filename": file, "line": line, "name": name} for file, line, name in stack[:8]]
    entry["site"] = frames.site(stack)
    entry["issued_by"] = frames.describe(*stack[0]) if stack else None


def _group(name: str, record: _Record) -> Group:
    state = record.state
    return {
        "backend": record.backend.kind,
        "name": name,
        "description": clip(state.info.description, 100) if state else "",
        "members": rank_ranges(record.members),
        "creation": record.creation,
        "created_at": record.created_at,
        "timeout_s": state.timeout_s if state else 0,
        "issued": record.issued,
        "destroyed": not record.live,
    }


def _first_collective(backend: str, group: str) -> Collective:
    return {
        "backend": backend,
        "group": group,
        "seq": 1,
        "op": "collective",
        "inputs": [],
        "outputs": [],
        "state": "CONNECTING",
        "duration_ms": None,
        "sends_to": [],
        "receives_from": [],
        "issued_at": time.time(),
        "site": None,
        "issued_by": None,
        "root": None,
        "sends": [],
        "expects": [],
    }
