"""Reads pieces of a job's log files, and finds the files that a process writes to. Any of it may hang with the disk."""

from __future__ import annotations

import contextlib
import os
import re
import stat

from nccl_supervisor.proto.log_files import MAX_PIECE_BYTES
from nccl_supervisor.proto.redaction import Secrets
from nccl_supervisor.proto.v1.node_record_pb2 import LogFile, LogPattern, LogPiece

_OVERLAP_BYTES = 4096  # Read before a tail, so that a secret which its start would cut is seen whole.
_COLOUR = re.compile(r"\x1b\[[\d;?]*[A-Za-z]")  # It would part a name from its value, or a secret in two.


def read(file: LogFile, offset: int | None, count: int) -> LogPiece:
    """With no offset, the end of the file."""
    count = min(count, MAX_PIECE_BYTES)
    try:
        # A worker can replace its log with a link to another file, or with a pipe.
        fd = os.open(file.path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
        try:
            if not stat.S_ISREG((found := os.fstat(fd)).st_mode):
                return LogPiece(trouble="it is not a regular file")
            start = file.start if file.start <= found.st_size else 0  # It has been emptied since.
            offset = min(max(found.st_size - count if offset is None else offset, start), found.st_size)
            return LogPiece(data=os.pread(fd, min(count, found.st_size - offset), offset), size=found.st_size)
        finally:
            os.close(fd)
    except (OSError, ValueError) as error:
        return LogPiece(trouble=getattr(error, "strerror", None) or str(error))


def read_redacted(file: LogFile, offset: int | None, count: int, secrets: Secrets) -> LogPiece:
    count = min(count, MAX_PIECE_BYTES - _OVERLAP_BYTES)
    piece = read(file, offset and max(offset - _OVERLAP_BYTES, 0), count + _OVERLAP_BYTES)
    data = secrets.hide(_COLOUR.sub("", piece.data.decode(errors="replace"))).encode()
    if len(data) > count:
        data = data[-count:]
        data = data.partition(b"\n")[2] or data
    piece.data = data
    return piece


def own_files() -> list[LogPattern]:
    """Those that our stdout and stderr go to, as after `> train.log` or under Slurm. Workers may inherit them."""
    found = {LogFile.STDOUT: file_behind("self", 1), LogFile.STDERR: file_behind("self", 2)}
    return [LogPattern(stream=each, path=file[0], start=file[1], shared=True) for each, file in found.items() if file]


def file_behind(pid: int | str, fd: int) -> tuple[str, int] | None:
    """The path and size of the regular file that the descriptor leads to, if that path leads to it for us too."""
    link = f"/proc/{pid}/fd/{fd}"
    with contextlib.suppress(OSError, UnicodeError):
        path, found = os.readlink(link), os.stat(link)
        if stat.S_ISREG(found.st_mode) and os.path.samestat(found, os.stat(path)):
            return path.encode().decode(), found.st_size
    return None
