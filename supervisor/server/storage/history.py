"""The reports of past jobs. Many nodes may share the folder, over a file system whose locks do not work.

So nothing is locked, and no file ever changes: each save is a new file, which is renamed into place once it is whole.
Whoever removes a file thus knows what it holds, and cannot take a save that came in the meantime.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError

from nccl_supervisor.proto.v1.job_state_pb2 import SavedState
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import StateCopy
from nccl_supervisor.supervisor.server.storage.old_history import OldHistory, UnreadableError

MAX_JOBS = 100

_HASHED = "~"
_FILE_NAME = re.compile(r"([^+]+)\+([^+]+)\+([0-9]+)\+([0-9]+)\.(pb|draft)")
_ABANDONED_NS = 3600 * 10**9
_READS = 10

_T = TypeVar("_T")


class HistoryError(Exception):
    """Why the history cannot be read or written, in a sentence for the user."""


def default_folder() -> Path:
    """The state folder."""
    if folder := os.environ.get("NCCL_SUPERVISOR_STATE_DIR"):
        return Path(folder).absolute()
    state_home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state_home).absolute() / "nccl-supervisor"


class _Entry(NamedTuple):
    """What a file's name says. That is enough to find a job, without opening a hundred files over a network."""

    name: str
    id: str
    started_us: int
    saved_ns: int
    file_name: str


class History:
    """The folder with each job's last report, and the database of the first release beside it."""

    def __init__(self, state_folder: Path) -> None:
        self.path = state_folder / "history"
        self._old = OldHistory(state_folder / "history.db")

    def save(self, report: Report, state: StateCopy | None = None) -> None:
        with self._explained("write"):
            for folder in (self.path.parent, self.path):  # Evidence holds source lines and exception texts.
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            # After every save that we can see, even if this node's clock is behind.
            saved_ns = max([time.time_ns(), *(entry.saved_ns + 1 for entry in self._entries())])
            stem = f"{_label(report.job)}+{_label(report.id)}+{max(int(report.started_at * 1e6), 0)}+{saved_ns}"
            # As protobuf bytes, so a field added later needs no migration.
            _write_whole(
                self.path / f"{stem}.pb", report.SerializeToString() + SavedState(state=state).SerializeToString()
            )
            self._prune()

    def latest_with_state(self, job_id: str) -> tuple[Report, StateCopy | None] | None:
        """The state is there if the job may go on, and a release that keeps one saved it."""

        def read() -> tuple[Report, StateCopy | None] | None:
            entry = next((entry for entry in self._jobs() if entry.id == _label(job_id)), None)
            return self._read_with_state(entry) if entry else None

        found = self._reading(read)
        if found and found[1]:
            return found
        return (report, None) if (report := self.latest(job_id)) else None

    def latest(self, job: str = "") -> Report | None:
        """The newest job of this name or id, or the newest of all."""
        found = self._reading(lambda: self._latest_file(job))
        try:
            old = self._old.latest(job)
        except UnreadableError as error:
            if found:
                return found
            raise HistoryError(str(error)) from None
        if found and old and found.id == old.id:  # It ran through an upgrade, or a downgrade.
            return max(found, old, key=_has_ended)
        return max(filter(None, (found, old)), key=lambda report: report.started_at, default=None)

    def names(self) -> list[str]:
        names = self._reading(lambda: [self._name(entry) for entry in self._jobs()])
        with contextlib.suppress(UnreadableError):
            names += self._old.names()
        return names

    def recent(self, most: int) -> list[Report]:
        """The jobs that changed last, the oldest first. What cannot be read is left out."""
        found: dict[str, Report] = {}
        with contextlib.suppress(UnreadableError):
            found = {old.id: old for name in set(self._old.names()) if (old := self._old.latest(name))}
        with contextlib.suppress(OSError):
            for entry in self._jobs()[:most]:
                with contextlib.suppress(OSError, HistoryError):
                    report = self._read(entry)
                    found[report.id] = max(report, found.get(report.id, report), key=_has_ended)
        return sorted(found.values(), key=lambda report: report.updated_at)[-most:]

    def _latest_file(self, job: str) -> Report | None:
        label = _label(job)
        fitting = [entry for entry in self._jobs() if not job or label in (entry.name, entry.id)]
        return self._read(max(fitting, key=lambda entry: entry.started_us)) if fitting else None

    def _name(self, entry: _Entry) -> str:
        return self._read(entry).job if entry.name.startswith(_HASHED) else entry.name

    def _read(self, entry: _Entry) -> Report:
        return self._read_with_state(entry)[0]

    def _read_with_state(self, entry: _Entry) -> tuple[Report, StateCopy | None]:
        path = self.path / entry.file_name
        with contextlib.suppress(DecodeError):
            report, saved = Report.FromString(content := path.read_bytes()), SavedState.FromString(content)
            if _label(report.id) == entry.id:
                report.DiscardUnknownFields()
                return report, saved.state if saved.HasField("state") else None
        raise HistoryError(f"cannot read the history in {path}: the file is damaged")

    def _reading(self, read: Callable[[], _T]) -> _T:
        """A running job's next save may remove a file that we have just listed. Over NFS that can be any error."""
        with self._explained("read"):
            for _ in range(_READS - 1):
                with contextlib.suppress(OSError):
                    return read()
            return read()

    def _entries(self, suffix: str = "pb") -> list[_Entry]:
        """In the order of their saving. Files that we do not know, such as a later release's, are left alone."""
        try:
            matches = filter(None, map(_FILE_NAME.fullmatch, os.listdir(self.path)))
        except (FileNotFoundError, NotADirectoryError):
            return []
        entries = [_Entry(m[1], m[2], int(m[3]), int(m[4]), m[0]) for m in matches if m[5] == suffix]
        return sorted(entries, key=lambda entry: (entry.saved_ns, entry.file_name))

    def _jobs(self) -> list[_Entry]:
        return _last_saves(self._entries())

    def _prune(self) -> None:
        entries = self._entries()
        abandoned = [draft for draft in self._entries("draft") if time.time_ns() - draft.saved_ns > _ABANDONED_NS]
        for entry in {*entries, *abandoned} - set(_last_saves(entries)[:MAX_JOBS]):
            with contextlib.suppress(OSError):  # Another node was first.
                (self.path / entry.file_name).unlink()

    @contextlib.contextmanager
    def _explained(self, purpose: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HistoryError(f"cannot {purpose} the history in {self.path}: {error.strerror}") from None


def _has_ended(report: Report) -> bool:
    return report.HasField("exit_status")


def _last_saves(entries: list[_Entry]) -> list[_Entry]:
    """One for each job, beginning with the job that changed last."""
    last: dict[str, _Entry] = {}
    for entry in reversed(entries):
        last.setdefault(entry.id, entry)
    return list(last.values())


def _label(text: str) -> str:
    """A job's name or id may hold any character, and be too long for a file's name."""
    if re.fullmatch(r"\w[\w.-]{0,63}", text, re.ASCII):
        return text
    return _HASHED + hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:32]


def _write_whole(path: Path, content: bytes) -> None:
    draft = path.with_suffix(".draft")
    descriptor = os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
    try:
        with open(descriptor, "wb") as file:
            file.write(content)
            file.flush()
            os.fsync(descriptor)  # The save before this one is about to be removed.
        draft.rename(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
        raise
