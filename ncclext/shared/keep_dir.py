"""The names in a --keep-dir, and how to read its manifests. Agents write them, and workers read them.

This is stored user data. docs/keep-dir.md describes the format, and a change to it needs a new FORMAT.
"""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import NamedTuple

from nccl_supervisor.ncclext.shared.keep_messages import Part, checked_part

FORMAT = 1
MANIFEST = "manifest.json"
RETIRED = "retired.txt"

_STEP_FOLDER = re.compile(r"step-([0-9]{1,19})-([0-9]{1,19})")
_MAX_NAME = 40


class DamagedError(ValueError):
    """A step's folder does not hold what its manifest says."""


class StepFolder(NamedTuple):
    """Of two, the one with the higher id was written later."""

    id: int
    step: int
    path: Path

    @classmethod
    def within(cls, folder: Path, step_id: int, step: int) -> StepFolder:
        return cls(step_id, step, folder / f"step-{step}-{step_id}")

    @property
    def is_complete(self) -> bool:
        return (self.path / MANIFEST).exists()

    @property
    def is_retired(self) -> bool:
        return (self.path / RETIRED).exists()

    def file_of(self, part: Part) -> Path:
        name = re.sub(r"\W", "_", part["name"], flags=re.ASCII)[:_MAX_NAME]
        return self.path / f"{name}-{part['digest']}.safetensors"

    def manifest(self, job: str, ranks: list[list[Part]]) -> str:
        parts = {part["digest"]: part for own in ranks for part in own}
        files = [{"file": self.file_of(part).name, **part} for part in parts.values()]
        numbers = {digest: number for number, digest in enumerate(parts)}
        by_rank = [[numbers[part["digest"]] for part in own] for own in ranks]
        return json.dumps({"format": FORMAT, "job": job, "step": self.step, "files": files, "ranks": by_rank}, indent=1)

    def read_ranks(self) -> list[list[Part]]:
        """The parts of each rank. Raises OSError or DamagedError."""
        try:
            manifest = json.loads((self.path / MANIFEST).read_bytes())
            if manifest["format"] != FORMAT:
                raise ValueError(f"it has format {manifest['format']}, and this release reads format {FORMAT}")
            if manifest["step"] != self.step or not manifest["ranks"] or not all(manifest["ranks"]):
                raise ValueError("it does not describe this step")
            files = list(map(checked_part, manifest["files"]))
            return [[files[number] for number in own] for own in manifest["ranks"]]
        except (ValueError, LookupError, TypeError) as error:
            raise DamagedError(f"{self.path / MANIFEST} cannot be read: {error}") from None


def step_folders(folder: Path) -> list[StepFolder]:
    """Complete or not, the newest first."""
    found = (_STEP_FOLDER.fullmatch(path.name) for path in folder.iterdir())
    return sorted((StepFolder(int(each[2]), int(each[1]), folder / each[0]) for each in found if each), reverse=True)


def best_first(folder: Path) -> list[StepFolder]:
    """The complete ones. The furthest comes first, since a later launch may have begun again, and retired ones last."""
    complete = (step for step in step_folders(folder) if step.is_complete)
    return sorted(complete, key=lambda step: (-1 if step.is_retired else step.step, step.id), reverse=True)
