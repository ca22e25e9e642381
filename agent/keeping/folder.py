"""What an agent does in --keep-dir. Every call may block for ever, so each runs in a thread of its own.

A step counts once its manifest is there, which is written last. Nothing is deleted until a newer step counts.
"""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from nccl_supervisor.ncclext.shared import keep_dir
from nccl_supervisor.ncclext.shared.keep_dir import StepFolder
from nccl_supervisor.ncclext.shared.keep_messages import Part
from nccl_supervisor.proto.transport import new_id

_OWNER = "owner.json"
_RETIRED = "retired.txt"
_OWNER_FIELDS: dict[str, Any] = {"format": int, "job": str, "launch": str, "launched_at": float}
_STEPS_KEPT = 2


class FolderError(Exception):
    """The folder cannot be used as it is."""


@dataclass(frozen=True)
class Folder:
    """The folder, and the job that may resume from it and write to it."""

    path: Path
    job: str

    def resumable(self, retire_up_to: int, why: str) -> tuple[list[StepFolder], str]:
        """The steps, and why the newest one is not among them if it is not."""
        self.path.mkdir(parents=True, exist_ok=True)
        self._check_owner(self._read_owner())
        steps = [step for step in keep_dir.step_folders(self.path) if step.is_complete]
        for step in steps:
            if step.id <= retire_up_to and not (step.path / _RETIRED).exists():
                _write_whole(step.path / _RETIRED, f"{why}\n")
        reasons = [_why_retired(step) for step in steps]
        passed_over = f"step {steps[0].step:,} is there, but {reasons[0]}" if steps and reasons[0] else ""
        return [step for step, reason in zip(steps, reasons, strict=True) if not reason], passed_over

    def begin(self, step: StepFolder, launch: str, launched_at: float) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        ours = dict(zip(_OWNER_FIELDS, (keep_dir.FORMAT, self.job, launch, launched_at), strict=True))
        if self._read_owner() is None:
            _write_whole(self.path / _OWNER, json.dumps(ours), unless_there=True)
        owner: dict[str, Any] = self._read_owner() or ours
        self._check_owner(owner)
        if owner["launch"] != launch:
            if owner["launched_at"] > launched_at:
                raise FolderError("a later launch of this job writes there")
            _write_whole(self.path / _OWNER, json.dumps(ours))
        step.path.mkdir(exist_ok=True)

    def commit(self, step: StepFolder, ranks: list[list[Part]]) -> None:
        sizes = {step.file_of(part): part["size"] for parts in ranks for part in parts}
        for path, size in sizes.items():
            if _size_of(path) != size:
                raise FolderError(
                    f"{path.name}, which another node has written, is not there. All must share the folder"
                )
        _sync(step.path)
        _write_whole(step.path / keep_dir.MANIFEST, step.manifest(self.job, ranks))
        _sync(self.path)
        self._delete_before(step)

    def discard(self, step: StepFolder) -> None:
        """A disk that this step has filled must have room again for the script's own checkpoints."""
        if not step.is_complete:
            shutil.rmtree(step.path, ignore_errors=True)

    def _delete_before(self, newest: StepFolder) -> None:
        """A step that is further along stays. It may be all that is left of work which this launch could not resume."""
        older = [step for step in keep_dir.step_folders(self.path) if step.id < newest.id]
        behind = [step for step in older if step.is_complete and step.step <= newest.step]
        for step in [*behind[_STEPS_KEPT - 1 :], *(step for step in older if not step.is_complete)]:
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


def _why_retired(step: StepFolder) -> str:
    try:
        reason = (step.path / _RETIRED).read_text(errors="replace").strip()[:200]
    except FileNotFoundError:
        return ""
    return f"{reason or 'it is retired'}. To resume it all the same, delete {step.path / _RETIRED}"
