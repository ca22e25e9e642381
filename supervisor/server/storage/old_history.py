"""Reads `history.db`, the SQLite file in which release 0.1.0 keeps its history.

It is never written or locked. A launcher of that release may be writing it from another node, and where locks do not
work, SQLite would take that one's journal for a crash's, and roll it back.
"""

from __future__ import annotations

import contextlib
import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from google.protobuf.message import DecodeError

from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import JobEntry

_SCHEMA_VERSION = 1
_READS = 10
# SQLite lets any column hold a value of any type.
_START = "(CASE WHEN typeof(started_at) IN ('real', 'integer') THEN started_at END)"
_REPORT = "(CASE WHEN typeof(report) = 'blob' THEN report END)"
_DAMAGED_ROW = "a row is damaged"


class UnreadableError(Exception):
    """Which file cannot be read, and why."""

    def __init__(self, path: Path, reason: object) -> None:
        super().__init__(f"cannot read the history in {path}: {reason}")


class OldHistory:
    """The paths of the database and of its journal. No connection is kept."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._journal = path.with_name(f"{path.name}-journal")

    def latest(self, job: str) -> Report | None:
        rows = self._rows(
            f"SELECT {_REPORT} FROM reports WHERE ? IN ('', name, id) ORDER BY {_START} DESC LIMIT 1", job
        )
        try:
            report = Report.FromString(rows[0][0] or b"") if rows else None
        except DecodeError as error:
            raise UnreadableError(self._path, error) from None
        if report is not None and not report.id:
            raise UnreadableError(self._path, _DAMAGED_ROW)
        return report

    def jobs(self) -> list[JobEntry]:
        rows = self._rows(f"SELECT CAST(id AS TEXT), CAST(name AS TEXT), {_START} FROM reports")
        return [JobEntry(id=job_id, job=name, started_at=started_at) for job_id, name, started_at in rows]

    def check(self) -> None:
        if self._rows(f"SELECT 1 FROM reports WHERE {_START} IS NULL OR typeof(report) != 'blob'"):
            raise UnreadableError(self._path, _DAMAGED_ROW)

    def _rows(self, query: str, *values: str) -> list[Any]:
        """Without a lock, an answer counts only if the file has not changed meanwhile."""
        reason: object = "it keeps changing"
        for _ in range(_READS):
            try:
                if (before := self._state()) is None:
                    return []
                with self._opened() as database:
                    (version,) = database.execute("PRAGMA user_version").fetchone()
                    if version > _SCHEMA_VERSION:
                        raise UnreadableError(self._path, f"it has schema {version}, and we know {_SCHEMA_VERSION}")
                    rows = database.execute(query, values).fetchall() if version else []
                if self._state() == before:
                    return rows
            except (OSError, sqlite3.Error) as error:
                reason = error.strerror if isinstance(error, OSError) else error
        raise UnreadableError(self._path, reason)

    def _state(self) -> tuple[bytes, int, bool] | None:
        try:
            with self._path.open("rb") as file:  # The header counts the commits.
                return file.read(100), self._path.stat().st_mtime_ns, self._journal.exists()
        except (FileNotFoundError, NotADirectoryError):
            return None

    @contextlib.contextmanager
    def _opened(self) -> Iterator[sqlite3.Connection]:
        with contextlib.ExitStack() as stack:
            uri = f"{self._path.as_uri()}?immutable=1"
            if self._journal.exists():  # A save is half done. SQLite undoes it, in a copy.
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                for path in (self._path, self._journal):
                    shutil.copyfile(path, folder / path.name)
                uri = (folder / self._path.name).as_uri()
            yield stack.enter_context(contextlib.closing(sqlite3.connect(uri, uri=True)))
