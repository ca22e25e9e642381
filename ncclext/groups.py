"""Follows a worker's process groups: cheap polls that show movement, and costly reads that show position."""

from __future__ import annotations

import json
import time
from collections import defaultdict
from dataclasses import dataclass, field

from nccl_supervisor.ncclext import c10d, entries, frames
from nccl_supervisor.ncclext.entries import Entry
from nccl_supervisor.ncclext.messages import Collective, Group, clip, rank_ranges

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

_Key = tuple[str, str]  # backend, name


@dataclass
class _Record:
    """The newest group of one name."""

    creation: int
    created_at: float
    state: c10d.GroupState | None = None  # None if it came and went between two polls.
    live: bool = False
    units: list[list[Entry]] = field(default_factory=list)
    issued: int = 0


class Groups:
    def __init__(self, torch: c10d.Torch) -> None:
        self._torch = torch
        self._records: dict[_Key, _Record] = {}
        self._live: list[c10d.GroupState] = []
        self._counters: dict[str, dict[str, dict[str, str]]] = {}
        self._last_entries: dict[str, list[Entry]] = {}  # By backend, as of the last read.
        self._marks: object = ([], {})
        self._moved_at = time.monotonic()
        self._read_marks: object = self._marks
        self._read_settled = True
        self._credit_s = _READING_BURST_S
        self._credit_at = time.monotonic()
        self._timing = self._blocking_wait = False
        self.error_handling = ""

    def poll(self) -> bool:
        """Whether any group has moved since the last poll."""
        self._live = self._torch.groups()
        for record in self._records.values():
            record.live = False
        for state in self._live:
            self._note(state)
        self._counters = {backend: self._torch.counters(backend) for backend in self.backends}
        marks = ([(state.info, state.sequence_number) for state in self._live], self._counters)
        moved, self._marks = marks != self._marks, marks
        if moved:
            self._moved_at = time.monotonic()
        return moved

    @property
    def backends(self) -> set[str]:
        return {state.info.backend for state in self._live}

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
        for backend, groups in self._counters.items():
            timed = backend == "nccl" and self._timing
            front = "last_started_collective" if timed else "last_enqueued_collective"
            if any(int(group[front]) > int(group["last_completed_collective"]) for group in groups.values()):
                return True
        return False

    @property
    def counters_blind(self) -> bool:
        """The counters cannot show a wait: PyTorch does not keep them, or NCCL is still connecting."""
        return any(self._blocking_wait or self._connecting(s) for s in self._live if s.info.backend == "nccl")

    @property
    def known_idle(self) -> bool:
        """The last read still holds, and found nothing unfinished."""
        units = (unit for record in self._records.values() if record.live for unit in record.units)
        return self._is_read() and not self.counters_blind and all(map(entries.is_finished, units))

    @property
    def used_gloo_p2p(self) -> bool:
        records = (record for (backend, _), record in self._records.items() if backend == "gloo" and record.live)
        return any(record.state and record.state.sequence_number > record.issued for record in records)

    def read(self, *, rationed: bool) -> bool:
        """Bring the entries up to date. False if that was needed but the ration is used up."""
        # With no record yet, a group may have come and gone between two polls. Only the entries show that.
        if self._is_read() and self._records:
            self._refresh_queued()
            return True
        now = time.monotonic()
        self._credit_s = min(self._credit_s + (now - self._credit_at) * _READING_SHARE, _READING_BURST_S)
        self._credit_at = now
        if rationed and self._credit_s <= 0:
            return False
        started = time.thread_time()
        if self._torch.loaded and not self._torch.foreign:
            for backend in ("gloo", "nccl"):
                self._read_backend(backend)
        self._credit_s -= time.thread_time() - started
        self._read_marks, self._read_settled = self._marks, now - self._moved_at >= _SETTLED_S
        return True

    def locate(self) -> None:
        """Find the lines that issued NCCL's collectives. The main thread has long moved on from them."""
        records = [record for (backend, _), record in self._records.items() if backend == "nccl"]
        if records and (stacks := self._torch.issuing_stacks()):
            for entry in (unit[-1] for record in records for unit in record.units):
                stack = stacks.get(entry["record_id"], [])
                entry["frames"] = [{"filename": file, "line": line, "name": name} for file, line, name in stack[:8]]
                entry["site"] = frames.site(stack)
                entry["issued_by"] = frames.describe(*stack[0]) if stack else None

    def dump(self) -> str:
        """The end of NCCL's recorder, or else Gloo's, as JSON with the fields that torchfrtrace needs."""
        backend = "nccl" if self._last_entries.get("nccl") else "gloo"
        infos = {
            name: each.state.info for (kind, name), each in self._records.items() if kind == backend and each.state
        }
        kept = [entry for entry in self._last_entries.get(backend, []) if entry["process_group"][0] in infos]
        while kept:
            used = (infos[name] for name in {entry["process_group"][0] for entry in kept})
            config = {
                info.name: {"name": info.name, "desc": info.description, "ranks": str(info.members)} for info in used
            }
            text = json.dumps({"version": self._torch.format_version, "pg_config": config, "entries": kept})
            if len(text) <= MAX_DUMP_BYTES:
                return text
            kept = kept[len(kept) // 2 + 1 :]
        return ""

    def groups(self) -> list[Group]:
        return [self._group(key, record) for key, record in self._records.items()]

    def collectives(self, *, deep: bool) -> list[Collective]:
        chosen: list[tuple[Collective, bool]] = []
        recent = RECENT_WHEN_DEEP if deep else RECENT
        for (backend, name), record in self._records.items():
            members = record.state.info.members if record.state else []
            blind = backend == "nccl" and self._blocking_wait
            unfinished = [] if blind else [unit for unit in record.units if not entries.is_finished(unit)]
            needed = {id(unit) for unit in unfinished[:2] + record.units[-1:]}
            for index, unit in enumerate(record.units):
                if id(unit) in needed or index >= len(record.units) - recent:
                    found = entries.collective(unit, members, timing=self._timing, blocking_wait=self._blocking_wait)
                    chosen.append((found, id(unit) in needed))
            if record.live and record.state and self._connecting(record.state) and not record.units:
                chosen.append((_first_collective(name), True))
        chosen.sort(key=lambda pair: pair[0]["issued_at"])
        return [found for index, (found, needed) in enumerate(chosen) if needed or index >= len(chosen) - recent]

    def _note(self, state: c10d.GroupState) -> None:
        key = (state.info.backend, state.info.name)
        record = self._records.get(key)
        if record is None or (record.state and record.state.info is not state.info):
            record = self._add(key, creation=record.creation + 1 if record else 1, created_at=time.time())
        if record.state is None and state.info.backend == "nccl":
            # PyTorch reads these when it makes a group, and a script may set them until then.
            self._timing, self._blocking_wait = c10d.timing(), c10d.blocking_wait()
            self.error_handling = c10d.error_handling()
        record.state, record.live = state, True

    def _add(self, key: _Key, *, creation: int, created_at: float) -> _Record:
        self._records.pop(key, None)
        if len(self._records) >= MAX_GROUPS:
            dead = next((old for old, record in self._records.items() if not record.live), None)
            if dead:
                del self._records[dead]
        self._records[key] = _Record(creation, created_at)
        return self._records[key]

    def _connecting(self, state: c10d.GroupState) -> bool:
        """NCCL counts a group's first collective before it connects, and records it afterwards."""
        recorded = str(state.info.recorder_id) in self._counters.get("nccl", {})
        return state.info.backend == "nccl" and state.sequence_number == 1 and not recorded

    def _is_read(self) -> bool:
        return self._read_marks == self._marks and self._read_settled

    def _read_backend(self, backend: str) -> None:
        recorded = self._torch.entries(backend)
        self._last_entries[backend] = recorded[-MAX_DUMPED_ENTRIES:]
        by_group: dict[str, dict[int, list[Entry]]] = defaultdict(lambda: defaultdict(list))
        for entry in recorded:
            by_group[entry["process_group"][0]][entry["pg_id"]].append(entry)
        for name, creations in by_group.items():
            if name and (backend, name) not in self._records:
                first = next(iter(creations.values()))[0]
                self._add((backend, name), creation=len(creations), created_at=first["time_created_ns"] / 1e9)
        overflowed = bool(recorded) and recorded[0]["record_id"] > 0
        for (record_backend, name), record in self._records.items():
            if record_backend == backend:
                _update(record, by_group.get(name, {}), overflowed=overflowed)

    def _refresh_queued(self) -> None:
        """The start of a send or receive moves no counter. Unfinished entries alone are cheap to read."""
        records = [record for (backend, _), record in self._records.items() if backend == "nccl" and record.live]
        waiting = [unit[-1] for record in records for unit in record.units if not entries.is_finished(unit)]
        if waiting and not self._blocking_wait:
            active = {entry["record_id"]: entry for entry in self._torch.entries("nccl", only_active=True)}
            for entry in waiting:
                entry.update(active.get(entry["record_id"], {"state": "completed"}))

    def _group(self, key: _Key, record: _Record) -> Group:
        state = record.state
        return {
            "backend": key[0],
            "name": key[1],
            "description": clip(state.info.description, 100) if state else "",
            "members": rank_ranges(state.info.members) if state else [],
            "creation": record.creation,
            "created_at": record.created_at,
            "timeout_s": state.timeout_s if state else 0,
            "issued": record.issued,
            "destroyed": not record.live,
        }


def _update(record: _Record, creations: dict[int, list[Entry]], *, overflowed: bool) -> None:
    state = record.state
    if state and state.info.recorder_id is not None:
        own = creations.get(state.info.recorder_id, [])
    elif state and record.live and state.sequence_number == 0:
        own = []  # Entries under this name belong to an earlier group.
    else:
        own = creations[max(creations)] if creations else []
    earlier = sum(not own or recorder_id < own[0]["pg_id"] for recorder_id in creations)
    record.creation = max(record.creation, earlier + 1)  # Polls miss a group that lives for less than one of them.
    units = entries.batches(own)
    older = [unit for unit in units[:-RECENT_WHEN_DEEP] if not entries.is_finished(unit)]
    record.units = older[:2] + units[-RECENT_WHEN_DEEP:]
    if own:
        record.issued = own[-1]["collective_seq_id"]
    if state and (state.info.backend == "nccl" or (overflowed and not own)):
        record.issued = max(record.issued, state.sequence_number)


def _first_collective(group: str) -> Collective:
    return {
        "backend": "nccl",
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
    }
