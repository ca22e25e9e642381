"""Gets a rank's output: from its node while the job runs, else from the file if it is here, else from the report."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence

import click

from nccl_supervisor.agent.system import log_reading
from nccl_supervisor.proto.log_files import MAX_PIECE_BYTES
from nccl_supervisor.proto.v1.node_record_pb2 import LogFile, LogPiece, LogTail, ReadLogRequest
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.cli.client.client import Client

_MAX_TAIL_BYTES = 64 << 20
_LAST_LINES_S = 15.0  # A launcher writes its last lines within this time of its job's end.

_Read = Callable[[int | None, int], LogPiece]


class UnreadableError(Exception):
    """Why a file cannot be had, to follow its name in a sentence."""


class Log:
    """One log file, and the way to it."""

    def __init__(self, client: Client, report: Report, attempt: int, file: LogFile, *, running: bool) -> None:
        self._file = file
        self._read: _Read = lambda offset, count: log_reading.read(file, offset, count)
        trouble = ""
        if running:
            try:
                self._read = self._reader_on_node(client, report, attempt)
            except click.ClickException as error:
                trouble = f"{error.format_message()}, and "
        if not running and file.shared and _is_written_after(file, report.updated_at + _LAST_LINES_S):
            raise UnreadableError("it has been written since the job ended, so it may be another job's")
        if (piece := self._read(None, 0)).trouble:
            raise UnreadableError(f"{trouble}{piece.trouble}{'' if running and not trouble else ' on this machine'}")
        self.size = piece.size
        if self.size < file.mark:
            raise UnreadableError("it has been cut short since")

    def pieces(self, start: int = 0) -> Iterator[bytes]:
        start = max(start, self._file.start if self._file.start <= self.size else 0)
        while start < self.size and (data := self._data(start, self.size - start)):
            start += len(data)
            yield data

    def before(self, end: int, lines: int) -> bytes:
        """At least so many lines, unless the file has fewer or they are huge."""
        first = max(self._file.start if self._file.start <= end else 0, end - _MAX_TAIL_BYTES)
        pieces, found = [], 0
        while end > first and found <= lines:
            start = max(end - MAX_PIECE_BYTES, first)
            pieces.append(self._data(start, end - start))
            end, found = start, found + pieces[-1].count(b"\n")
        return b"".join(reversed(pieces))

    def _data(self, offset: int, count: int) -> bytes:
        if (piece := self._read(offset, min(count, MAX_PIECE_BYTES))).trouble:
            raise click.ClickException(f"cannot read {self._file.path}: {piece.trouble}")
        return piece.data

    def _reader_on_node(self, client: Client, report: Report, attempt: int) -> _Read:
        def read(offset: int | None, count: int) -> LogPiece:
            where = {"job": report.id, "attempt": attempt, "rank": self._file.rank, "stream": self._file.stream}
            return client.read_log(ReadLogRequest(offset=offset, bytes=count, **where))  # type: ignore[arg-type]

        read(None, 0)
        return read


def stored_tails(report: Report, attempt: int) -> Sequence[LogTail]:
    """The newest first."""
    incidents = [each for each in reversed(report.incidents) if each.attempt == attempt]
    last = report.last_output if attempt == report.attempt else ()
    return [*last, *(tail for incident in incidents for tail in incident.evidence.output)]


def _is_written_after(file: LogFile, unix_time: float) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return os.stat(file.path).st_mtime > unix_time
    return False
