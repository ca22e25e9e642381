"""Finds the files to which another launcher sends its workers' output."""

from __future__ import annotations

from collections.abc import Sequence

from nccl_supervisor.agent.system.log_reading import file_behind
from nccl_supervisor.proto.log_files import ATTEMPT_FOLDER, RANK_FOLDER
from nccl_supervisor.proto.v1.node_record_pb2 import LogFile, LogPattern

_STREAMS = {LogFile.STDOUT: 1, LogFile.STDERR: 2}


def patterns(attempt: int, pids: Sequence[int], own: Sequence[LogPattern]) -> list[LogPattern]:
    """`pids` are by local rank, with 0 for one that we cannot see. `own` has the files of our own stdout and stderr."""
    starts = {pattern.path: pattern.start for pattern in own}
    found: dict[tuple[int, str], LogPattern] = {}
    for local_rank, pid in enumerate(pids):
        for stream, fd in _STREAMS.items():
            if pid and (file := file_behind(pid, fd)):
                # In torchrun's layout, one pattern serves every rank and attempt.
                path = file[0].replace(f"/attempt_{attempt}/{local_rank}/", ATTEMPT_FOLDER + RANK_FOLDER[1:])
                pattern = LogPattern(stream=stream, path=path, shared=path in starts, start=starts.get(path, 0))
                found.setdefault((stream, path), pattern).local_ranks.append(local_rank)
    return list(found.values())
