"""`--report FILE`."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import click

from nccl_supervisor.proto.transport import new_id
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.cli.client.as_json import as_json, dumps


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
            if report.path.exists() and not report.path.is_file():
                raise OSError(0, "it is not a regular file")
            report._draft.touch()
            report._draft.unlink()
        except OSError as error:
            cure = "Give --report a file in a folder that exists and can be written."
            raise click.UsageError(f"cannot write the report {name}: {error.strerror}. {cure}") from None
        return report

    def write(self, report: Report) -> None:
        """A reader sees the old report or the new one, never a part."""
        try:
            self._draft.write_text(dumps(as_json(report)) + "\n")
            self._draft.replace(self.path)
        except OSError as error:
            with contextlib.suppress(OSError):
                self._draft.unlink()
            raise OSError(f"cannot write the report {self.path}: {error.strerror}") from None

    @property
    def _draft(self) -> Path:
        return self.path.with_name(f".{self.path.name}.{self._writer}")
