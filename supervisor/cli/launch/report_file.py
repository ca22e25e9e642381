"""`--report FILE`."""

from __future__ import annotations

import contextlib
import os
import re
from dataclasses import dataclass, field
from pathlib import Path

import click

from nccl_supervisor.proto.transport import new_id
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.cli.client import as_json

_REPORT_OR_NOTHING = re.compile(rb'\s*(\{\s*"version":\s*\d+,\s*"job":\s*"|(\{\s*\}\s*)?\Z)')
_HEAD_BYTES = 4096


@dataclass(frozen=True)
class ReportFile:
    """The file of `--report`, which is replaced whole on each change."""

    path: Path
    # Not the pid: nodes that share the folder write the same report, and may have the same pid.
    _writer: str = field(default_factory=new_id)

    @classmethod
    def checked(cls, name: str) -> ReportFile:
        report = cls(Path(os.path.realpath(name)))
        try:
            report._check_replaceable()
            report._draft.touch()
            report._draft.unlink()
        except OSError as error:
            cure = "Give --report a new file in a folder that exists and can be written."
            raise click.UsageError(f"cannot write the report {name}: {error.strerror}. {cure}") from None
        return report

    def write(self, report: Report) -> None:
        """A reader sees the old report or the new one, never a part."""
        try:
            self._check_replaceable()  # The script may have written a file of that name since.
            with self._draft.open("w") as file:
                as_json.write(report, file)
                file.write("\n")
            self._draft.replace(self.path)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._draft.unlink()
            raise OSError(f"cannot write the report {self.path}: {error.strerror}") from None

    def _check_replaceable(self) -> None:
        if self.path.exists() and not self.path.is_file():
            raise OSError(0, "it is not a regular file")
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            if not _REPORT_OR_NOTHING.match(file.read(_HEAD_BYTES)):
                raise OSError(0, "that file holds something other than a report")

    @property
    def _draft(self) -> Path:
        return self.path.with_name(f".{self.path.name}.{self._writer}")
