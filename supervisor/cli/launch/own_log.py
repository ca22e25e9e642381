"""The launcher's own messages in the job's log folder, with the time of each."""

from __future__ import annotations

import datetime
import os
from pathlib import Path

from nccl_supervisor.agent.runtime.console import Console
from nccl_supervisor.proto.log_files import OWN_LOG
from nccl_supervisor.proto.redaction import Secrets


class OwnLog:
    """The file, which a thread writes, so that a slow or full disk costs lines and nothing else."""

    def __init__(self, folder: Path, secrets: Secrets) -> None:
        self._file = Console(os.open(folder / OWN_LOG, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
        self._secrets = secrets

    def write(self, text: str) -> None:
        now = datetime.datetime.now().astimezone().isoformat(" ", "milliseconds")
        lines = "".join(f"{now} {line}\n" for line in self._secrets.hide_known(text).split("\n"))
        self._file.write(lines.encode(errors="backslashreplace"))

    def flush(self, patience_s: float) -> None:
        self._file.flush(patience_s)
