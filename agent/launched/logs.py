"""Where the workers' output goes: torchrun's log flags, with its folder layout and line prefixes.

A stream that is redirected passes through a pipe rather than straight into its file, so that a full disk
costs the log and not the worker.
"""

from __future__ import annotations

import contextlib
import os
import re
import socket
import string
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from nccl_supervisor.agent.launched import tee
from nccl_supervisor.agent.launched.launch import Launch, LaunchError, Streams
from nccl_supervisor.agent.runtime.console import Console
from nccl_supervisor.agent.system import log_reading
from nccl_supervisor.proto.log_files import ATTEMPT_FOLDER, RANK_FOLDER
from nccl_supervisor.proto.text import plain, size_text
from nccl_supervisor.proto.v1.node_record_pb2 import LogFile, LogPattern

_NAMES = {Streams.STDOUT: "stdout", Streams.STDERR: "stderr"}
_MAX_NAME_BYTES = 100
_SLOW_READER_S = 300.0
_POLL_S = 0.01


@dataclass(frozen=True)
class WorkerOutput:
    """The descriptors that one worker writes to, and the path of its error file."""

    stdout: int | None  # As for Popen: None inherits ours.
    stderr: int | None
    error_file: str


class Logs:
    """The job's log folder, and the threads that copy the workers' output into it and onto the console."""

    def __init__(self, launch: Launch, job: str, scratch: Path, stdout: Console, stderr: Console) -> None:
        self._launch = launch
        self._settings = launch.logs
        self._consoles = {Streams.STDOUT: stdout, Streams.STDERR: stderr}
        self._pumps: dict[tee.Pump, threading.Thread] = {}
        self._has_teed: set[Streams] = set()
        self._warned = self._has_given_up = False
        self._disabled = self._settings.folder == Path(os.devnull)
        has_files = any([*self._settings.redirects.values(), *self._settings.tee.values()])
        self.kept = not self._disabled and (has_files or self._settings.folder is not None)
        self.folder = self._make_folder(job) if self.kept else scratch
        self.patterns = self._patterns()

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
        self._pumps = {pump: thread for pump, thread in self._pumps.items() if thread.is_alive()}
        with contextlib.ExitStack() as opened:
            ends: list[int | None] = []
            for stream, name in _NAMES.items():
                if self._is_logged(local_rank, stream):
                    source, end = os.pipe()
                    opened.callback(os.close, end)
                    log, lines = (
                        tee.LogFile(folder / f"{name}.log"),
                        self._lines(folder.parent, stream, local_rank, rank),
                    )
                    pump = tee.Pump(source, log, self._guarded, self._consoles[stream], lines)
                    self._pumps[pump] = threading.Thread(target=pump.run, daemon=True)
                    self._pumps[pump].start()
                    ends.append(end)
                else:
                    ends.append(None if self._is_shown(local_rank) else subprocess.DEVNULL)
            yield WorkerOutput(ends[0], ends[1], "" if self._disabled else str(folder / "error.json"))

    def flush(self, patience_s: float, is_hurried: Callable[[], bool]) -> None:
        """Waits for the console's reader to take what `--tee` has for it. A pager may pause for minutes."""
        say, before = self._consoles[Streams.STDERR].say_once, 0
        began_at = moved_at = time.monotonic()
        while (unshown := self._unshown_bytes()) or any(thread.is_alive() for thread in self._pumps.values()):
            now = time.monotonic()
            if unshown != before:
                moved_at, before = now, unshown
            if not unshown and now - moved_at >= patience_s:  # Some other process holds a worker's pipe.
                return
            if unshown and now - began_at >= patience_s:
                if is_hurried() or now - moved_at >= _SLOW_READER_S:
                    self._has_given_up = True
                    say(f"nobody has read the last {size_text(unshown)} of output. It is in {self.folder}")
                    return
                say("waiting for the rest of the output to be read. Ctrl-C ends the wait.")
            time.sleep(_POLL_S)

    def _make_folder(self, job: str) -> Path:
        """Its name begins with the run id, as torchrun's does: a script can find it by TORCHELASTIC_RUN_ID."""
        run_id = self._launch.run_id
        name = os.fsencode(re.sub(r"[^\w.-]", "_", job))[:_MAX_NAME_BYTES].decode(errors="ignore")
        prefix = "_".join([run_id.replace("/", "_"), *[name] * (job != run_id), time.strftime("%Y-%m-%d_%H-%M-%S_")])
        base = self._settings.folder
        try:
            if base is None:
                base = Path(tempfile.mkdtemp(prefix="torchelastic_"))
            base.mkdir(parents=True, exist_ok=True)
            return Path(tempfile.mkdtemp(prefix=prefix, dir=base)).absolute()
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

    def _patterns(self) -> list[LogPattern]:
        patterns, inherited = [], {each.stream: each for each in log_reading.own_files()}
        for stream, name in _NAMES.items():
            kind, ranks = LogFile.Stream.Value(name.upper()), range(self._launch.workers)
            path = f"{plain(str(self.folder))}{ATTEMPT_FOLDER}{RANK_FOLDER[1:]}{name}.log"
            logged = [rank for rank in ranks if self._is_logged(rank, stream)]
            patterns.append(LogPattern(stream=kind, path=path, local_ranks=logged))
            if shared := inherited.get(kind):
                shared.local_ranks.extend(rank for rank in ranks if rank not in logged and self._is_shown(rank))
                patterns.append(shared)
        return [pattern for pattern in patterns if pattern.local_ranks]

    def _lines(self, folder: Path, stream: Streams, local_rank: int, rank: int) -> tee.Lines | None:
        if not (self._is_teed(local_rank, stream) and self._is_shown(local_rank)):
            return None
        template = self._settings.prefix_template or "[${role_name}$local_rank]:"
        prefix = string.Template(template).safe_substitute(
            role_name=self._launch.role, local_rank=local_rank, rank=rank, hostname=socket.gethostname()
        )
        needles = [os.fsencode(needle) for needle in self._settings.duplicate_filters.get(stream, [])]

        def show(lines: list[bytes]) -> None:
            self._has_teed.add(stream)
            if not self._has_given_up:  # The exit would wait for these too.
                self._consoles[stream].write(b"".join(lines), had_room=True)
            unmarked = ((line, line.removeprefix(os.fsencode(prefix))) for line in lines if needles)
            if wanted := b"".join(line for line, own in unmarked if any(needle in own for needle in needles)):
                path = folder / f"filtered_{_NAMES[stream]}.log"
                self._guarded(path, lambda: _append(path, wanted))

        return tee.Lines(os.fsencode(prefix), show)

    def _unshown_bytes(self) -> int:
        queued = sum(self._consoles[stream].unwritten_bytes for stream in tuple(self._has_teed))
        return queued + sum(pump.unshown_bytes for pump in self._pumps)

    def _guarded(self, path: Path, write: Callable[[], None]) -> None:
        try:
            write()
        except OSError as error:
            if not self._warned:
                self._warned = True
                self._consoles[Streams.STDERR].say(f"cannot write {path}: {error.strerror}. Training goes on.")


def _append(path: Path, data: bytes) -> None:
    with path.open("ab") as file:
        file.write(data)
