"""The reports of past jobs. Many nodes may share the folder, over a file system whose locks do not work.

So nothing is locked, and no file ever changes: each save is a new file, which is renamed into place once it is whole.
Whoever removes a file thus knows what it holds, and cannot take a save that came in the meantime.
"""

from __future__ import annotations

import contextlib
import hashlib
import math
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple, TypeVar

from google.protobuf.message import DecodeError

from nccl_supervisor.proto.v1.job_state_pb2 import SavedState
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import JobEntry, StateCopy
from nccl_supervisor.supervisor.server.listing import entry_of, script_in_name
from nccl_supervisor.supervisor.server.storage.old_history import OldHistory, UnreadableError

MAX_JOBS = 1000

_HASHED = "~"
_FILE_NAME = re.compile(r"([^+]+)\+([^+]+)\+([0-9]+)\+([0-9]+)\.(pb|draft)")
_SCRIPT_FILE = re.compile(r"([^+]+)\+([^+]+)\.script")
_YEAR_3000 = 32_503_680_000
_ABANDONED_NS = 3600 * 10**9
_READS = 10
_MAX_TROUBLES = 8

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
    """What a file's name says. That is enough to find a job, without opening a thousand files over a network."""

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
        self._damaged: set[str] = set()  # The ids of the jobs that could not be read.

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
            if report.script and report.script != script_in_name(report.job, report.id):
                # An empty file, since earlier releases would not read a report whose name had another part.
                (self.path / f"{_label(report.id)}+{_label(report.script)}.script").touch(mode=0o600)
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
        return [job.job for job in self.listing(0)]

    def listing(self, described: int) -> list[JobEntry]:
        """Every job, the newest first. Only the first few are read, and `troubles` tells of those that cannot be."""
        files: dict[str, _Entry] = {}
        jobs: dict[str, JobEntry] = {}
        with contextlib.suppress(UnreadableError):
            jobs = {job.id: job for job in self._old.jobs()}
        old_ids = set(jobs)
        with contextlib.suppress(OSError):
            scripts = self._scripts()
            for entry in self._jobs():
                script = scripts.get(entry.id, "")
                job = JobEntry(id=entry.id, job=entry.name, script=script, started_at=entry.started_us / 1e6)
                if _HASHED in entry.id + entry.name + script and (report := self._try_to_read(entry.id, entry)):
                    job = entry_of(report)
                files[job.id], jobs[job.id] = entry, job
        listed = sorted(jobs.values(), key=lambda job: -job.started_at)
        for job in listed[:described]:
            if report := self._try_to_read(job.id, None if job.id in old_ids else files[job.id]):
                job.CopyFrom(entry_of(report))
        return listed

    def recent(self, most: int) -> list[Report]:
        """The jobs that changed last, the oldest first. What cannot be read is left out."""
        found: dict[str, Report] = {}
        with contextlib.suppress(UnreadableError):
            names = {job.job for job in self._old.jobs()}
            found = {old.id: old for name in names if (old := self._old.latest(name))}
        with contextlib.suppress(OSError):
            for entry in self._jobs()[:most]:
                if report := self._try_to_read(entry.id, entry):
                    found[report.id] = max(report, found.get(report.id, report), key=_has_ended)
        return sorted(found.values(), key=lambda report: report.updated_at)[-most:]

    def troubles(self) -> list[str]:
        """What cannot be read now: the folder, the database, or a job that has failed to be read before."""
        found = []
        try:
            with self._explained("read"), contextlib.suppress(FileNotFoundError):
                os.scandir(self.path).close()
        except HistoryError as error:
            return [str(error)]
        try:
            self._old.check()
        except UnreadableError as error:
            found.append(str(error))
        for job_id in sorted(self._damaged)[:_MAX_TROUBLES]:
            try:
                self.latest(job_id)
                self._damaged.discard(job_id)
            except HistoryError as error:
                found.append(str(error))
        return list(dict.fromkeys(found))

    def _try_to_read(self, job_id: str, entry: _Entry | None) -> Report | None:
        with contextlib.suppress(OSError, HistoryError):
            if entry:
                return self._read(entry)
        try:
            return self.latest(job_id)  # A later save may have replaced the file.
        except HistoryError:
            self._damaged.add(job_id)
            return None

    def _latest_file(self, job: str) -> Report | None:
        label = _label(job)
        fitting = [entry for entry in self._jobs() if not job or label in (entry.name, entry.id) or job == entry.id]
        return self._read(max(fitting, key=lambda entry: entry.started_us)) if fitting else None

    def _read(self, entry: _Entry) -> Report:
        return self._read_with_state(entry)[0]

    def _read_with_state(self, entry: _Entry) -> tuple[Report, StateCopy | None]:
        path = self.path / entry.file_name
        with contextlib.suppress(DecodeError):
            report, saved = Report.FromString(content := path.read_bytes()), SavedState.FromString(content)
            if _label(report.id) == entry.id and _has_sound_times(report):
                report.DiscardUnknownFields()
                return report, saved.state if saved.HasField("state") else None
        self._damaged.add(entry.id)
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
        entries = [_Entry(m[1], m[2], int(m[3]), int(m[4]), m[0]) for m in self._files(_FILE_NAME) if m[5] == suffix]
        return sorted(entries, key=lambda entry: (entry.saved_ns, entry.file_name))

    def _scripts(self) -> dict[str, str]:
        """By id, for the jobs whose names do not tell."""
        return {match[1]: match[2] for match in self._files(_SCRIPT_FILE)}

    def _files(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        try:
            return list(filter(None, map(pattern.fullmatch, os.listdir(self.path))))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def _jobs(self) -> list[_Entry]:
        return _last_saves(self._entries())

    def _prune(self) -> None:
        scripts = self._files(_SCRIPT_FILE)  # First, since a job's report is written before this file.
        entries = self._entries()
        abandoned = [draft for draft in self._entries("draft") if time.time_ns() - draft.saved_ns > _ABANDONED_NS]
        kept = {entry.id: entry for entry in _last_saves(entries)[:MAX_JOBS]}
        names = [entry.file_name for entry in {*entries, *abandoned} - set(kept.values())]
        for name in (*names, *(match[0] for match in scripts if match[1] not in kept)):
            with contextlib.suppress(OSError):  # Another node was first.
                (self.path / name).unlink()

    @contextlib.contextmanager
    def _explained(self, purpose: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise HistoryError(f"cannot {purpose} the history in {self.path}: {error.strerror}") from None


def _has_ended(report: Report) -> bool:
    return report.HasField("exit_status")


def _has_sound_times(report: Report) -> bool:
    moments = (report.started_at, report.updated_at, *(incident.at for incident in report.incidents))
    return all(0 <= at < _YEAR_3000 for at in moments) and math.isfinite(report.lost_s + report.training_s)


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
