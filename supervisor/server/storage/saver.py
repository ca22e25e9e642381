"""Saves reports from a thread, so that a slow, full or hung disk costs a report and nothing else."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

_RETRY_S = 5.0


class _OfOneJob(Protocol):
    """A report, or something that holds one."""

    @property
    def id(self) -> str: ...


_Entry = TypeVar("_Entry", bound=_OfOneJob)


class Saver(Generic[_Entry]):
    """Only the newest report of each job is written. One that fails is tried again until a newer one comes."""

    def __init__(self, write: Callable[[_Entry], None], warn: Callable[[str], None]) -> None:
        self._write = write
        self._warn = warn
        self._changed = threading.Condition()
        self._pending: dict[str, _Entry] = {}
        self._failed: dict[str, _Entry] = {}
        self._writing = self._has_warned = False
        threading.Thread(target=self._run, name="saver", daemon=True).start()

    def save(self, report: _Entry) -> None:
        with self._changed:
            self._pending[report.id] = report
            self._changed.notify_all()

    def flush(self, timeout_s: float) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._pending and not self._writing, timeout_s)

    def _run(self) -> None:
        while True:
            with self._changed:
                self._writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._pending, _RETRY_S if self._failed else None)
                reports, self._pending, self._failed = self._failed | self._pending, {}, {}
                self._writing = True
            for report in reports.values():
                try:
                    self._write(report)
                except Exception as error:
                    self._failed[report.id] = report
                    if not self._has_warned:
                        self._has_warned = True
                        self._warn(f"{error}. The job goes on.")
            self._has_warned &= bool(self._failed)  # The next outage gets a line of its own.
