"""What an agent does in --keep-dir. Every call may block for ever, so each runs in a thread of its own.

A step counts once its manifest is there, which is written last. No such step is deleted until a newer one counts.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from nccl_supervisor.ncclext.shared import keep_dir
from nccl_supervisor.ncclext.shared.keep_dir import StepFolder
from nccl_supervisor.ncclext.shared.keep_messages import Part
from nccl_supervisor.proto.transport import new_id

_OWNER = "owner.json"
_OWNER_FIELDS: dict[str, Any] = {"format": int, "job": str, "launch": str, "launched_at": float}


class FolderError(Exception):
    """The folder cannot be used as it is."""


@dataclass(frozen=True)
class Folder:
    """The folder, and the job that may resume from it and write to it."""

    path: Path
    job: str

    def resumable(
        self, retire_up_to: int, why: str, ranges: Sequence[tuple[int, int, str]] = ()
    ) -> tuple[list[StepFolder], str]:
        """The steps, the best first. If all are retired, why the newest is. The arguments are those of a List."""
        self._make()
        self._check_owner(self._read_owner())
        for step in keep_dir.best_first(self.path):
            for above, up_to, reason in ((-1, retire_up_to, why), *ranges):
                if above < step.id <= up_to:
                    _retire(step, reason)
        steps = keep_dir.best_first(self.path)
        resumable = [step for step in steps if not step.is_retired]
        return resumable, _why_retired(steps[0]) if steps and not resumable else ""

    def begin(self, step: StepFolder, launch: str, launched_at: float) -> None:
        self._make()
        ours = dict(zip(_OWNER_FIELDS, (keep_dir.FORMAT, self.job, launch, launched_at), strict=True))
        if self._read_owner() is None:
            _write_whole(self.path / _OWNER, json.dumps(ours), unless_there=True)
        owner: dict[str, Any] = self._read_owner() or ours
        self._check_owner(owner)
        if owner["launch"] != launch:
            if owner["launched_at"] > launched_at:
                raise FolderError("a later launch of this job writes there")
            _write_whole(self.path / _OWNER, json.dumps(ours))
        for left_over in keep_dir.step_folders(self.path):
            if left_over.id < step.id:  # Its write was cut short, and this one may need the room.
                self.discard(left_over)
        step.path.mkdir(exist_ok=True)

    def commit(self, step: StepFolder, ranks: list[list[Part]], parent_id: int) -> None:
        sizes = {step.file_of(part): part["size"] for parts in ranks for part in parts}
        if any(_size_of(path) != size for path, size in sizes.items()):
            raise FolderError("the files that other nodes have written are not there. All must share the folder")
        _sync(step.path)
        _write_whole(step.path / keep_dir.MANIFEST, step.manifest(self.job, ranks))
        _sync(self.path)
        self._delete_before(step, parent_id)

    def discard(self, step: StepFolder) -> None:
        """A disk that this step has filled must have room again for the script's own checkpoints."""
        if not step.is_complete:
            shutil.rmtree(step.path, ignore_errors=True)

    def _make(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
        except FileExistsError:
            raise FolderError("it is not a folder") from None

    def _delete_before(self, newest: StepFolder, parent_id: int) -> None:
        """The parent stays. So does the furthest step, which may be all that is left of work that was not resumed."""
        older = [step for step in keep_dir.best_first(self.path) if step.id < newest.id]
        behind = sorted((step for step in older if step.step <= newest.step), reverse=True)
        parent = [step for step in older if step.id == parent_id] or behind[:1]
        further = [step for step in older if step.step > newest.step and step not in parent]
        if parent and parent[0].step > newest.step:
            _retire(parent[0], "the script has set its count back since")
            further = [step for step in further if step.step > parent[0].step]
        for step in set(older) - {*parent, *further[:1]}:
            with contextlib.suppress(OSError):
                (step.path / keep_dir.MANIFEST).unlink(missing_ok=True)  # First, so that no half step counts.
                shutil.rmtree(step.path)

    def _read_owner(self) -> dict[str, Any] | None:
        try:
            owner = json.loads((self.path / _OWNER).read_bytes())
            return {name: kind(owner[name]) for name, kind in _OWNER_FIELDS.items()}
        except FileNotFoundError:
            return None
        except (ValueError, LookupError, TypeError):
            raise FolderError(f"its {_OWNER} is damaged. Delete that file if the folder is this job's") from None

    def _check_owner(self, owner: dict[str, Any] | None) -> None:
        if owner and owner["format"] != keep_dir.FORMAT:
            raise FolderError(f"it has format {owner['format']}, and this release knows only {keep_dir.FORMAT}")
        if owner and owner["job"] != self.job:
            cure = f"Give this job another folder, or {shlex.quote('--job=' + owner['job'])} if it is that job"
            raise FolderError(f"it belongs to job {owner['job']}, and this is {self.job}. {cure}")


def write_unsynced(path: Path, pieces: Iterable[memoryview]) -> BinaryIO:
    """The buffer is needed only for this much, and not for the sync."""
    with contextlib.ExitStack() as stack:
        file = stack.enter_context(open(path, "wb"))
        file.writelines(pieces)
        file.flush()
        stack.pop_all()
    return file


def sync_and_close(file: BinaryIO) -> None:
    with file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)  # Or the cache would hold a third copy.


def _write_whole(path: Path, text: str, *, unless_there: bool = False) -> None:
    draft = path.with_name(f".{path.name}.{new_id()}")
    try:
        sync_and_close(write_unsynced(draft, [memoryview(text.encode())]))
        if unless_there:
            try:
                return os.link(draft, path)
            except FileExistsError:
                return None
            except OSError:  # A bucket that is mounted as a folder has no links.
                pass
        draft.replace(path)
        return _sync(path.parent)
    finally:
        draft.unlink(missing_ok=True)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    with contextlib.suppress(OSError):  # Not every file system can.
        os.fsync(descriptor)
    os.close(descriptor)


def _size_of(path: Path) -> int | None:
    """By opening it, which makes NFS ask its server."""
    try:
        with open(path, "rb") as file:
            return os.fstat(file.fileno()).st_size
    except FileNotFoundError:
        return None


def _retire(step: StepFolder, why: str) -> None:
    if not step.is_retired:
        _write_whole(step.path / keep_dir.RETIRED, f"{why}\n")


def _why_retired(step: StepFolder) -> str:
    mark = step.path / keep_dir.RETIRED
    reason = mark.read_text(errors="replace").strip()[:200] or "it is retired"
    return f"step {step.step:,} is there, but {reason}. To resume it all the same, delete {mark}"
