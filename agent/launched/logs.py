"""Where the workers' output goes: torchrun's log flags, with its folder layout and line prefixes.

A stream that is redirected passes through a pipe rather than straight into its file, so that a full disk
costs the log and not the worker.
"""

from __future__ import annotations

import contextlib
import os
import socket
import string
import subprocess
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nccl_supervisor.agent.launched.launch import Launch, LaunchError, Streams
from nccl_supervisor.agent.runtime.console import Console, write_all

_NAMES = {Streams.STDOUT: "stdout", Streams.STDERR: "stderr"}
_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class WorkerOutput:
    """The descriptors that one worker writes to, and the path of its error file."""

    stdout: int | None  # As for Popen: None inherits ours.
    stderr: int | None
    error_file: str


class Logs:
    """The job's log folder, and the threads that copy the workers' output into it and onto the console."""

    def __init__(self, launch: Launch, scratch: Path, stdout: Console, stderr: Console) -> None:
        self._launch = launch
        self._settings = launch.logs
        self._consoles = {Streams.STDOUT: stdout, Streams.STDERR: stderr}
        self._pumps: list[threading.Thread] = []
        self._warned = False
        self._disabled = self._settings.folder == Path(os.devnull)
        has_files = any([*self._settings.redirects.values(), *self._settings.tee.values()])
        self.kept = not self._disabled and (has_files or self._settings.folder is not None)
        self.folder = self._make_folder() if self.kept else scratch

    def shows_stderr(self, local_rank: int) -> bool:
        return self._is_shown(local_rank) and (
            self._is_teed(local_rank, Streams.STDERR) or not self._is_logged(local_rank, Streams.STDERR)
        )

    def standby_output(self, local_rank: int) -> list[int | None]:
        """A stdout and stderr that are a terminal only if the worker's will be."""
        inherited = (self._is_shown(local_rank) and not self._is_logged(local_rank, stream) for stream in _NAMES)
        return [None if each else subprocess.DEVNULL for each in inherited]

    @contextlib.contextmanager
    def open(self, attempt: int, local_rank: int, rank: int) -> Iterator[WorkerOutput]:
        """The descriptors are valid inside the block, which is where the worker must be started."""
        folder = self.folder / f"attempt_{attempt}" / str(local_rank)
        self._guarded(folder, lambda: folder.mkdir(parents=True, exist_ok=True))
        self._pumps = [pump for pump in self._pumps if pump.is_alive()]
        with contextlib.ExitStack() as opened:
            ends: list[int | None] = []
            for stream in _NAMES:
                if self._is_logged(local_rank, stream):
                    source, end = os.pipe()
                    opened.callback(os.close, end)
                    arguments = (source, folder, stream, self._line_sink(folder.parent, stream, local_rank, rank))
                    self._pumps.append(threading.Thread(target=self._pump, args=arguments, daemon=True))
                    self._pumps[-1].start()
                    ends.append(end)
                else:
                    ends.append(None if self._is_shown(local_rank) else subprocess.DEVNULL)
            yield WorkerOutput(ends[0], ends[1], "" if self._disabled else str(folder / "error.json"))

    def flush(self, patience_s: float) -> None:
        for pump in self._pumps:
            pump.join(patience_s)

    def _make_folder(self) -> Path:
        base = self._settings.folder
        try:
            if base is None:
                base = Path(tempfile.mkdtemp(prefix="torchelastic_"))
            base.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=f"{self._launch.run_id.replace('/', '_')}_", dir=base)).absolute()
        except OSError as error:
            place = base or "the temporary folder"
            reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise LaunchError(f"cannot write logs in {place}: {reason}. Give --log-dir a writable folder.") from None

    def _is_shown(self, local_rank: int) -> bool:
        return self._settings.shown_ranks is None or local_rank in self._settings.shown_ranks

    def _is_teed(self, local_rank: int, stream: Streams) -> bool:
        return stream in self._settings.tee.get(local_rank, Streams.NONE)

    def _is_logged(self, local_rank: int, stream: Streams) -> bool:
        redirected = stream in self._settings.redirects.get(local_rank, Streams.NONE)
        return not self._disabled and (redirected or self._is_teed(local_rank, stream))

    def _line_sink(self, folder: Path, stream: Streams, local_rank: int, rank: int) -> Callable[[list[bytes]], None]:
        if not (self._is_teed(local_rank, stream) and self._is_shown(local_rank)):
            return lambda lines: None
        template = self._settings.prefix_template or "[${role_name}$local_rank]:"
        prefix = string.Template(template).safe_substitute(
            role_name=self._launch.role, local_rank=local_rank, rank=rank, hostname=socket.gethostname()
        )
        needles = [os.fsencode(needle) for needle in self._settings.duplicate_filters.get(stream, [])]

        def sink(lines: list[bytes]) -> None:
            marked = [(os.fsencode(prefix) + line, any(needle in line for needle in needles)) for line in lines]
            self._consoles[stream].write(b"".join(line for line, _ in marked))
            if wanted := b"".join(line for line, matches in marked if matches):
                path = folder / f"filtered_{_NAMES[stream]}.log"
                self._guarded(path, lambda: _append(path, wanted))

        return sink

    def _pump(self, source: int, folder: Path, stream: Streams, sink: Callable[[list[bytes]], None]) -> None:
        path, partial = folder / f"{_NAMES[stream]}.log", b""
        log = _LogFile(path)
        self._guarded(path, lambda: log.write(b""))
        while chunk := os.read(source, _CHUNK_BYTES):
            self._guarded(path, lambda: log.write(chunk))
            lines = (partial + chunk).splitlines(keepends=True)
            unfinished = not lines[-1].endswith((b"\n", b"\r")) and len(lines[-1]) < _CHUNK_BYTES
            partial = lines.pop() if unfinished else b""
            sink(lines)
        if partial:
            sink([partial + b"\n"])
        os.close(source)
        self._guarded(path, log.close)

    def _guarded(self, path: Path, write: Callable[[], None]) -> None:
        try:
            write()
        except OSError as error:
            if not self._warned:
                self._warned = True
                self._consoles[Streams.STDERR].say(f"cannot write {path}: {error.strerror}. Training goes on.")


class _LogFile:
    """One log file. It is opened at the first write that succeeds, since the disk may have space again later."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._fd: int | None = None

    def write(self, data: bytes) -> None:
        if self._fd is None:
            self._fd = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        write_all(self._fd, data)

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)


def _append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)
