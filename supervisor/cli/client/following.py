"""Follows jobs from one poll to the next: through restarts, past a supervisor that goes away, to their end."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass

import click

from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.cli.client.client import Client

# A look at a rank that trains holds its GIL for 0.1 s, out of a ration of 1% of the time. More of them would use
# up what the diagnosis of a real fault needs. Ranks that wait are looked at anyway.
LOOK_EVERY_S = 30.0
_RANKS_PER_S = 4000
_MAX_ENDED = 3  # Beside jobs that still run. A daemon has ever more of them.


@dataclass(frozen=True)
class Poll:
    """What one round of asking has found."""

    at: float  # Unix time.
    reports: list[Report]
    unanswered: list[str]  # The ids of those that are as last seen.
    problems: list[str]

    @property
    def is_last(self) -> bool:
        return bool(self.reports) and all(report.HasField("exit_status") for report in self.reports)


class Follower:
    """The last report of each job that is being watched, and when the next look is due."""

    def __init__(self, client: Client, job: str, interval_s: float | None) -> None:
        self.client = client
        self._job = job
        self._interval_s = interval_s
        self._reports: dict[str, Report] = {}  # By id.
        self._problems: list[str] = []
        self._has_polled = False
        self._look_due_at = 0.0
        client.warn = self._problems.append

    def poll(self) -> Poll:
        """Only the first raises: a wrong name, address or token is not worth waiting on."""
        self._problems.clear()
        if look := time.monotonic() >= self._look_due_at:
            self._look_due_at = time.monotonic() + LOOK_EVERY_S
        try:
            running = {report.id: report for report in self.client.running(self._job, look=look)}
        except click.ClickException as error:
            if not self._has_polled:
                raise
            running = {}
            self._problems.append(error.format_message())
        if self._job and not running and not self._has_polled:
            if (past := self.client.past(self._job)) is None:
                raise self.client.unknown_job(self._job)
            self._reports[past.id] = past
        self._has_polled = True
        # A job that was launched again takes the place of its old self.
        names = {report.job for report in running.values()}
        missing = {key: self._ending(each) for key, each in self._reports.items() if each.job not in names}
        ended = sorted((each.updated_at, key) for key, each in missing.items() if each.HasField("exit_status"))
        for _, key in ended[:-_MAX_ENDED] if running else ():
            del missing[key]
        self._reports = running | missing
        unanswered = [key for key, report in missing.items() if not report.HasField("exit_status")]
        return Poll(time.time(), list(self._reports.values()), unanswered, list(dict.fromkeys(self._problems)))

    def pause_s(self, poll: Poll) -> float:
        return self._interval_s or max(1.0, sum(len(report.ranks) for report in poll.reports) / _RANKS_PER_S)

    def _ending(self, last_seen: Report) -> Report:
        if not last_seen.HasField("exit_status"):
            with contextlib.suppress(click.ClickException):
                return self.client.ending(last_seen.id) or last_seen
        return last_seen
