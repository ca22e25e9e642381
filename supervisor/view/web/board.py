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
from nccl_supervisor.supervisor.view.web.census import Census

MAX_ENDED = 50
_FRESH_S = 0.5
_RANKS_RENEWED_PER_S = 4000


class Entry:
    """One report, and what has been worked out from it."""

    def __init__(self, report: Report, earlier: Entry | None = None) -> None:
        self.report = report
        self._made_at = time.monotonic()
        self._incident_times = {incident.at for incident in report.incidents}
        # A report drops old incidents, and a counter must not fall.
        counted: set[float] = earlier._incident_times if earlier else set()
        self.incidents_by_kind: Counter[int] = Counter(each.kind for each in report.incidents if each.at not in counted)
        self.incidents_by_kind.update(earlier.incidents_by_kind if earlier else ())

    @property
    def age_s(self) -> float:
        return time.monotonic() - self._made_at

    @property
    def ended(self) -> bool:
        return self.report.HasField("exit_status")

    @property
    def training(self) -> bool:
        """Every rank of this attempt has been through a collective, and no fault has been found since."""
        spans = self.report.attempts[-1:] if self.report.state == Report.RUNNING else []
        return any(span.HasField("training_at") and not span.HasField("ended_at") for span in spans)

    @functools.cached_property
    def census(self) -> Census:
        return Census(self.report)


class Board:
    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs
        self._live: dict[str, Entry] = {}  # By id. Only those that a reader has asked for.
        self._ended: dict[str, Entry] = {}
        self._renewing = asyncio.Lock()
        jobs.listeners.append(self._hear)

    async def entries(self) -> list[Entry]:
        """Those that have ended, then the others, each with the oldest first."""
        async with self._renewing:
            fresh_s = max(_FRESH_S, sum(len(each.report.ranks) for each in self._live.values()) / _RANKS_RENEWED_PER_S)
            for host in self._jobs.named(""):
                known = self._live.get(host.spec.id)
                if not host.ended and (known is None or known.age_s >= fresh_s):
                    self._live[host.spec.id] = Entry(host.report(), known)
                    await asyncio.sleep(0)  # Agents go first.
            ids = [host.spec.id for host in self._jobs.named("")]
            self._live = {job_id: self._live[job_id] for job_id in ids if job_id in self._live}
            return [*self._ended.values(), *self._live.values()]

    def _hear(self, report: Report) -> None:
        if report.HasField("exit_status"):
            self._ended[report.id] = Entry(report, self._live.pop(report.id, None))
            if len(self._ended) > MAX_ENDED:
                del self._ended[next(iter(self._ended))]
        elif report.id in self._live:
            self._live[report.id] = Entry(report, self._live[report.id])
