"""Reads the recorder now and then for digests, and answers the supervisor's questions about what it has sent."""

from __future__ import annotations

import math
import time
import weakref
from collections import deque
from typing import NamedTuple

from nccl_supervisor.ncclext.backends import c10d, cuda
from nccl_supervisor.ncclext.backends.arguments import MAX_NOTES
from nccl_supervisor.ncclext.backends.base import GroupInfo
from nccl_supervisor.ncclext.backends.gloo import Gloo
from nccl_supervisor.ncclext.checks import digests, schedule
from nccl_supervisor.ncclext.checks.digests import Seen
from nccl_supervisor.ncclext.observe.groups import Groups, Recorded
from nccl_supervisor.ncclext.shared import frames, steps
from nccl_supervisor.ncclext.shared.messages import Checks, Collective, Digest, Mark, Place, Question, Recalled
from nccl_supervisor.ncclext.shared.timeouts import POLL_S

LEAST_MEMBERS = 2

# Where hooks feed the recorder, a call that the backend refuses has a number for a moment.
_SETTLED_S = 0.3
_READS_REMEMBERED = 4
_MAX_PARAMETERS = 8000

_Read = dict[GroupInfo, dict[int, Seen]]


class _Covered(NamedTuple):
    """How far a group's digests have come, and the newest snapshot from before that."""

    seq: int
    snapshot: int


class Checker:
    """When the next read is due, what the last ones found, and how far each group has been covered."""

    def __init__(self, torch: c10d.Torch, groups: Groups) -> None:
        self._torch = torch
        self._groups = groups
        self._covered: weakref.WeakKeyDictionary[GroupInfo, _Covered] = weakref.WeakKeyDictionary()
        self._reads: deque[_Read] = deque(maxlen=_READS_REMEMBERED)
        self._began_at: float | None = None  # At the first collective.
        self._due_at = self._listen_from = self._last_until = 0.0
        self._counts = deque([(time.monotonic(), 0)], maxlen=2)  # Of collectives, at the last two reads.
        self._read_s: deque[float] = deque(maxlen=3)

    def poll(self) -> list[Digest]:
        now = time.time()
        if not self._has_peers:
            return []
        found: list[Digest] = []
        if self._began_at is None and self._groups.count:
            self._began_at = time.monotonic()
            self._plan(now)
        elif self._began_at is not None and not 0 < self._due_at - now <= self._period_s():  # The clock may be set.
            if {count for _, count in self._counts} != {self._groups.count}:
                started = time.thread_time()
                found = self._read(until=now - _SETTLED_S, is_last=False)
                self._read_s.append(time.thread_time() - started)
            self._plan(now)
        self._torch.arguments.note_frequent(on=now >= self._listen_from)
        return found

    def last_digests(self, *, ended_well: bool) -> list[Digest]:
        """After a fault the ranks go their own ways. What a snapshot may hold is compared all the same."""
        until = math.inf if ended_well else steps.sealed[-1].begun_at if steps.sealed else 0.0
        if not self._has_peers or until <= self._last_until:
            return []
        self._last_until = until
        return self._read(until=until, is_last=True)

    def answer(self, question: Question) -> Checks:
        answer: Checks = {"answers": question["id"]}
        if place := question.get("collective"):
            answer["may_be_misnumbered"] = place["backend"] != Gloo.kind and self._groups.graphs.may_be_unseen()
            if recalled := self._recall(place):
                answer["recalled"] = recalled
        elif "parameters_of" in question and steps.parameter_sums:
            answer["parameters"] = steps.parameter_sums(question["parameters_of"])[:_MAX_PARAMETERS]
        elif "gpus" in question:
            answer["gpu_uuids"] = cuda.uuids_in_use()
        return answer

    @property
    def _has_peers(self) -> bool:
        return self._torch.place is not None and self._torch.place[1] >= LEAST_MEMBERS and self._torch.loaded

    def _period_s(self) -> float:
        return schedule.period_s(time.monotonic() - (self._began_at or 0.0), min(self._read_s, default=0.0))

    def _plan(self, now: float) -> None:
        """Calls that the recorder will have lost by the next read are not worth noting."""
        self._due_at = (now // (period_s := self._period_s()) + 1) * period_s
        self._counts.append((time.monotonic(), self._groups.count))
        (then, before), (later, count) = self._counts
        self._listen_from = self._due_at - MAX_NOTES * (later - then) / max(count - before, 1) - 2 * POLL_S

    def _read(self, *, until: float, is_last: bool) -> list[Digest]:
        def read() -> list[Digest]:
            self._reads.append({})
            recorded = (each for each in self._groups.read_whole() if is_last or not each.group["destroyed"])
            return [digest for each in recorded for digest in self._digests(each, until, is_last=is_last)]

        return self._torch.guarded("compare collectives", read, [])

    def _digests(self, recorded: Recorded, until: float, *, is_last: bool) -> list[Digest]:
        group, info, numbering, units = recorded
        # One rank may capture a collective while another replays it, and only the first then counts it.
        if len(info.members) < LEAST_MEMBERS or "launched" in group:
            return []
        covered = self._covered.get(info, _Covered(0, 0))
        only_finished = not is_last and not info.backend.counters_stand_still
        seen = digests.by_number(units, after_seq=covered.seq, until=until, only_finished=only_finished)
        if not seen:
            return []
        snapshots = list(steps.sealed)
        marks = [Mark(seq=0, snapshot=covered.snapshot)]
        # Across a gap, what is wrong here may have been wrong since the last read.
        if units[0][-1]["collective_seq_id"] <= covered.seq + 1:
            marks += digests.marks(seen, snapshots[-4:])
        last = seen[max(seen)]
        before = [snapshot for snapshot, begun_at in snapshots if begun_at <= last.issued_at]
        self._covered[info], self._reads[-1][info] = _Covered(max(seen), max(before, default=covered.snapshot)), seen
        assert self._torch.place is not None
        splits = digests.exchanges(units, seen, self._torch.place[1])
        return list(digests.digests(group, numbering, seen, marks, splits))

    def _recall(self, place: Place) -> Recalled | None:
        for info, seen in (pair for read in reversed(self._reads) for pair in read.items()):
            if (info.backend.kind, info.name) == (place["backend"], place["group"]) and place["seq"] in seen:
                wanted, recorder = seen[place["seq"]], info.backend.recorder
                assert recorder is not None
                stacks: dict[int, list[frames.Place]]
                stacks = self._torch.guarded("find where collectives were issued", recorder.stacks, {})
                return Recalled(
                    collective=_collective(place, wanted, stacks.get(wanted.record_id, [])),
                    arguments=wanted.arguments,
                )
        return None


def _collective(place: Place, seen: Seen, stack: list[frames.Place]) -> Collective:
    return {
        **place,
        "op": seen.signature.partition(" ")[0],
        "inputs": [{"sizes": list(seen.sizes), "dtype": seen.dtype}],
        "outputs": [],
        "state": "FINISHED",
        "duration_ms": None,
        "sends_to": [],
        "receives_from": [],
        "issued_at": seen.issued_at,
        "site": frames.site(stack),
        "issued_by": frames.describe(*stack[0]) if stack else None,
        "root": None,
        "sends": [],
        "expects": [],
    }
