"""The jobs that one supervisor holds, and which of them a greeting belongs to."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import TypeVar

from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import Hello, JobEntry, StateCopy
from nccl_supervisor.supervisor.core.events import RefusedError, Save
from nccl_supervisor.supervisor.core.job import admission, takeover
from nccl_supervisor.supervisor.server.host import JobHost
from nccl_supervisor.supervisor.server.listing import entry_of
from nccl_supervisor.supervisor.server.storage.history import History, HistoryError
from nccl_supervisor.supervisor.server.storage.saver import Saver

MAX_JOBS = 256

_HISTORY_S = 1.0
_HISTORY_FOR_READERS_S = 5.0  # An agent's greeting cannot wait so long.
# A job that has ended is forgotten. If its agents return, the history tells them how it ended.
_DESERTED_S = 600.0

_T = TypeVar("_T")


class Jobs:
    """A host for each job, by id, and the history that they are saved to."""

    def __init__(
        self, history: History, warn: Callable[[str], None], *, only: str | None = None, log_reports: bool = False
    ) -> None:
        """An embedded supervisor ends with its own job, so it takes `only` the job of that name."""
        self.saver: Saver[Save] = Saver(lambda save: history.save(save.report, save.state), warn)
        self.listeners: list[Callable[[Report], None]] = []  # Each is given every report that the core publishes.
        self.address = ""  # What `--supervisor` takes to reach a daemon, once it listens.
        self.history_troubles: list[str] = []  # As of the last read. Each has had a line in the log.
        self._history = history
        self._warn = warn
        self._only = only
        self._logged: dict[str, object] | None = {} if log_reports else None
        self._hosts: dict[str, JobHost] = {}  # By id, the oldest first.

    def named(self, job: str) -> list[JobHost]:
        """Those of this name or id, or all, that have not ended. The last is the one that a name most likely means."""
        self._forget_deserted()
        hosts = [host for host in self._hosts.values() if not host.ended and job in ("", host.spec.name, host.spec.id)]
        return sorted(hosts, key=lambda host: not host.has_only_spares) if job else hosts

    async def past(self, job: str) -> Report | None:
        return await self._read_history(lambda: self._history.latest(job), _HISTORY_FOR_READERS_S)

    async def listing(self, described: int) -> list[JobEntry]:
        """The newest first. An embedded supervisor has only its own job to show."""
        running = {}
        for host in self.named(""):
            running[host.spec.id] = entry = entry_of(host.report(), running=True)
            entry.deserted |= not host.outboxes or host.has_only_spares
        past = None
        if self._only is None:
            most = described and described + len(running)  # The history has those too.
            past = await self._read_history(lambda: self._history.listing(most), _HISTORY_FOR_READERS_S)
        jobs = [*running.values(), *(job for job in past or () if job.id not in running)]
        return sorted(jobs, key=lambda job: -job.started_at)

    async def check_history(self) -> None:
        await self._read_history(lambda: None, _HISTORY_FOR_READERS_S)

    async def flush(self) -> None:
        """Waits until the history has what was published so far, unless the disk is slow."""
        await asyncio.to_thread(self.saver.flush, _HISTORY_S)

    async def earlier(self, most: int) -> list[Report]:
        """The last jobs in the history, the oldest first. An embedded supervisor has only its own job to show."""
        return [] if self._only is not None else await asyncio.to_thread(self._history.recent, most)

    async def host_for(self, hello: Hello) -> JobHost:
        admission.check_limits(hello)
        spec = hello.job
        if self._only is not None and spec.name != self._only:
            raise RefusedError(
                f"this node has job {spec.name}, but the supervisor at that address belongs to job {self._only}. "
                "Give all nodes the same --rdzv-id, or each job a port of its own."
            )
        saved: tuple[Report, StateCopy | None] | None = None
        if hello.joined and spec.id not in self._hosts:
            saved = await self._read_history(lambda: self._history.latest_with_state(spec.id), _HISTORY_S)
        if hello.joined and spec.id in self._hosts:
            return self._hosts[spec.id]
        namesake = next((host for host in reversed(self.named(spec.name)) if host.takes_new_nodes), None)
        is_new_node = not (saved or takeover.has_run(hello))
        if namesake and is_new_node:
            return namesake
        if namesake and not namesake.started and namesake.fits(hello) and (not saved or _goes_on(saved[0], hello)):
            # New nodes were here first, as when the node that hosts the supervisor has been replaced.
            host = self._hosts.pop(namesake.spec.id)
            host.spec.id = spec.id
        elif len(self.named("")) >= MAX_JOBS:
            raise RefusedError(f"the supervisor already has {MAX_JOBS} jobs, which is the limit")
        else:
            host = self._hosts.get(spec.id) or JobHost(hello, self._save, self._warn)
        if saved:
            host.remember(*saved)
        self._hosts[spec.id] = host
        return host

    def close(self) -> None:
        for host in self._hosts.values():
            host.close()

    def _save(self, save: Save) -> None:
        report = save.report
        # Until its first attempt a job may yet turn out to be an older one, under that one's id.
        if report.ranks or report.HasField("exit_status"):
            self.saver.save(save)
        for listener in self.listeners:  # Later, so that none can delay or break the orders that follow a report.
            asyncio.get_running_loop().call_soon(listener, report)
        if self._logged is not None and self._logged.get(report.id) != (news := _news(report)):
            self._logged[report.id] = news
            self._warn(plain(f"job {report.job}: {news}"))

    async def _read_history(self, read: Callable[[], _T | None], timeout_s: float) -> _T | None:
        def read_after_saves() -> tuple[_T | None, list[str]]:
            self.saver.flush(_HISTORY_S / 2)
            try:
                return read(), self._history.troubles()
            except HistoryError as error:
                return None, list(dict.fromkeys([str(error), *self._history.troubles()]))

        try:
            found, troubles = await asyncio.wait_for(asyncio.to_thread(read_after_saves), timeout_s)
        except asyncio.TimeoutError:
            found, troubles = None, [f"cannot read the history in {self._history.path}: the disk does not answer"]
        for trouble in troubles:
            if trouble not in self.history_troubles:
                self._warn(plain(f"{trouble}. Running jobs go on."))
        self.history_troubles = troubles
        return found

    def _forget_deserted(self) -> None:
        now = asyncio.get_running_loop().time()
        for job_id, host in list(self._hosts.items()):
            is_due = now - host.deserted_at > _DESERTED_S if host.ended else not host.started
            if is_due and not host.outboxes:
                self._hosts.pop(job_id).close()
                (self._logged or {}).pop(job_id, None)


def _goes_on(saved: Report, hello: Hello) -> bool:
    return not saved.HasField("exit_status") or takeover.takes_back(saved.ending_cause, hello)


def _news(report: Report) -> str:
    """A daemon's log has a line for each change of state, and each incident."""
    last = report.incidents[-1] if report.incidents else None
    incident = (
        f": {last.summary}" if last and last.attempt == report.attempt and not report.HasField("exit_status") else ""
    )
    return f"attempt {report.attempt} {Report.State.Name(report.state).lower()}{incident}"
