"""The reports of past jobs, in SQLite. Several launchers may share one file."""

from __future__ import annotations

import contextlib
import os
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from google.protobuf.message import DecodeError

from nccl_supervisor.proto.v1.report_pb2 import Report

SCHEMA_VERSION = 1
MAX_JOBS = 100
FILE_NAME = "history.db"

# A report is kept as its protobuf bytes, so a field added later needs no migration.
_SCHEMA = """
CREATE TABLE reports (
    id TEXT PRIMARY KEY,
    name TEXT NOT NULL,
    started_at REAL NOT NULL,
    saved INTEGER NOT NULL,  -- Counts saves. The jobs that changed last are the ones to keep.
    report BLOB NOT NULL
)
"""


class HistoryError(Exception):
    pass


def default_path() -> Path:
    if folder := os.environ.get("NCCL_SUPERVISOR_STATE_DIR"):
        return Path(folder).absolute() / FILE_NAME
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state_home).absolute() / "nccl-supervisor" / FILE_NAME


class History:
    def __init__(self, path: Path) -> None:
        self.path = path

    def save(self, report: Report) -> None:
        with self._open("write") as database:
            database.execute("BEGIN IMMEDIATE")
            if self._version(database) == 0:
                database.execute(_SCHEMA)
                database.execute(f"PRAGMA user_version = {SCHEMA_VERSION}")
            database.execute(
                "REPLACE INTO reports VALUES (?, ?, ?, (SELECT coalesce(max(saved), 0) + 1 FROM reports), ?)",
                (report.id, report.job, report.started_at, report.SerializeToString()),
            )
            database.execute(
                "DELETE FROM reports WHERE id NOT IN (SELECT id FROM reports ORDER BY saved DESC LIMIT ?)", (MAX_JOBS,)
            )
            database.execute("COMMIT")

    def latest(self, job: str = "") -> Report | None:
        """The newest job of this name or id, or the newest of all."""
        if not os.path.exists(self.path):
            return None
        with self._open("read") as database:
            if self._version(database) == 0:
                return None
            query = "SELECT report FROM reports WHERE ? IN ('', name, id) ORDER BY started_at DESC LIMIT 1"
            row = database.execute(query, (job,)).fetchone()
            return Report.FromString(row[0]) if row else None

    def names(self) -> list[str]:
        if not os.path.exists(self.path):
            return []
        with self._open("read") as database:
            return [name for (name,) in database.execute("SELECT name FROM reports")] if self._version(database) else []

    @contextlib.contextmanager
    def _open(self, purpose: str) -> Iterator[sqlite3.Connection]:
        try:
            if purpose == "write":
                self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
                self.path.touch(mode=0o600)  # Evidence holds source lines and exception texts.
            with contextlib.closing(sqlite3.connect(self.path, timeout=5, isolation_level=None)) as database:
                yield database
        except (OSError, sqlite3.Error, DecodeError) as error:
            reason = error.strerror if isinstance(error, OSError) else error
            raise HistoryError(f"cannot {purpose} the history in {self.path}: {reason}") from None

    def _version(self, database: sqlite3.Connection) -> int:
        version: int = database.execute("PRAGMA user_version").fetchone()[0]
        if version > SCHEMA_VERSION:
            raise HistoryError(
                f"{self.path} has schema {version}, from a newer release; this one knows {SCHEMA_VERSION}"
            )
        return version
