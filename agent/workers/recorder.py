"""Keeps the ranks' Flight Recorder dumps of an incident, as the files that PyTorch's torchfrtrace reads."""

from __future__ import annotations

import json
import pickle
import re
import shutil
import threading
from collections.abc import Callable, Mapping
from pathlib import Path

MAX_FOLDERS = 32
_FOLDER = re.compile(r".*-attempt-\d+")


class RecorderDumps:
    """The folder that the dumps go to, and the thread that writes the latest ones."""

    def __init__(self, root: Path, warn: Callable[[str], None]) -> None:
        self._root = root
        self._warn = warn
        self._writing: threading.Thread | None = None

    def keep(self, job_id: str, attempt: int, dumps: Mapping[int, str]) -> str:
        """Returns the folder at once. A slow disk must not delay the restart."""
        if not dumps:
            return ""
        folder = self._root / f"{re.sub(r'[^0-9A-Za-z]', '_', job_id)}-attempt-{attempt}"
        self._writing = threading.Thread(target=self._write, args=(folder, dumps), daemon=True)
        self._writing.start()
        return str(folder)

    def flush(self, timeout_s: float) -> None:
        if self._writing:
            self._writing.join(timeout_s)

    def _write(self, folder: Path, dumps: Mapping[int, str]) -> None:
        try:
            self._root.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            for rank, text in dumps.items():
                # The tool reads nothing but pickles. These hold plain data, and we never load one.
                (folder / f"rank_{rank}").write_bytes(pickle.dumps(json.loads(text)))
            ours = [each for each in self._root.iterdir() if _FOLDER.fullmatch(each.name)]
            for old in sorted(ours, key=_changed_at)[:-MAX_FOLDERS]:
                shutil.rmtree(old, ignore_errors=True)
        except (OSError, ValueError) as error:
            self._warn(f"cannot keep the Flight Recorder dumps in {self._root}: {error}. The job goes on.")


def _changed_at(folder: Path) -> float:
    try:
        return folder.stat().st_mtime
    except FileNotFoundError:  # Another node that shares the folder has removed it.
        return 0.0
