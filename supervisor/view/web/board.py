"""The jobs as the page and /metrics see them.

Readers cause no look at the ranks, so workers never feel them. And a report takes every rank, so all readers share
one, which is renewed less often the more ranks there are. A change of state or an incident renews it at once.
"""

from __future__ import annotations

import asyncio
import functools
import time
from collections import Counter

from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.server.jobs import Jobs
from nccl_supervisor.supervisor.view.summary import Summary, summarize

MAX_PAST = 50
_FRESH_S = 0.5
_RANKS_RENEWED_PER_S = 4000
_HISTORY_S = 1.0  # After our start, readers wait this long for the disk. Then they go without it until it answers.


class Entry:
    """One report of a job, with its summary and its running count of incidents."""

    def __init__(self, report: Report, earlier: Entry | None = None, *, from_history: bool = False) -> None:
        self.report = report
        self._from_history = from_history
        self._made_at = time.monotonic() - (max(time.time() - report.updated_at, 0) if from_history else 0)
        self._incident_times = {incident.at for incident in report.incidents}
        # A report drops old incidents, and a counter must not fall.
        counted: set[float] = earlier._incident_times if earlier else set()
        self.incidents_by_kind: Counter[int] = Counter(each.kind for each in report.incidents if each.at not in counted)
        self.incidents_by_kind.update(earlier.incidents_by_kind if earlier else ())

    @property
    def age_s(self) -> float:
        """Of the report, whichever supervisor made it."""
        return time.monotonic() - self._made_at

    @functools.cached_property
    def summary(self) -> Summary:
        return summarize(self.report, supervised=not self._from_history)


class Board:
    """The newest entry of each job: those that this supervisor holds, and the last that it or its history has had."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._live: dict[str, Entry] = {}  # By id. Only those that a reader has asked for.
        self._past: dict[str, Entry] = {}  # By id, the oldest first.
        self._renewing = asyncio.Lock()
        self._loading = asyncio.create_task(self._load_history())
        self._load_by = time.monotonic() + _HISTORY_S
        jobs.listeners.append(self._hear)

    async def entries(self) -> list[Entry]:
        """The past ones, then the live ones, each with the oldest first."""
        if (left_s := self._load_by - time.monotonic()) > 0:
            await asyncio.wait([self._loading], timeout=left_s)
        async with self._renewing:
            fresh_s = max(_FRESH_S, sum(len(each.report.ranks) for each in self._live.values()) / _RANKS_RENEWED_PER_S)
            for host in self._jobs.named(""):
                known = self._live.get(host.spec.id)
                if not host.ended and (known is None or known.age_s >= fresh_s):
                    self._take(host.report())
                    await asyncio.sleep(0)  # Agents go first.
            ids = [host.spec.id for host in self._jobs.named("")]
            self._live = {job_id: self._live[job_id] for job_id in ids if job_id in self._live}
            return [*self._past.values(), *self._live.values()]

    def _hear(self, report: Report) -> None:
        if report.HasField("exit_status") or report.id in self._live or report.id in self._past:
            self._take(report)

    def _take(self, report: Report) -> None:
        """A past job is live again when its nodes return to it."""
        entry = Entry(report, self._live.pop(report.id, None) or self._past.pop(report.id, None))
        (self._past if report.HasField("exit_status") else self._live)[report.id] = entry
        self._drop_oldest()

    async def _load_history(self) -> None:
        found = {}
        for report in await self._jobs.earlier(MAX_PAST):
            found[report.id] = entry = Entry(report, from_history=True)
            _ = entry.summary  # Now and one by one, since the first reader would hold up the agents for all of them.
            await asyncio.sleep(0)
        known = self._live.keys() | self._past.keys()
        self._past = {job_id: entry for job_id, entry in found.items() if job_id not in known} | self._past
        self._drop_oldest()

    def _drop_oldest(self) -> None:
        for job_id in list(self._past)[:-MAX_PAST]:
            del self._past[job_id]
