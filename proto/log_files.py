"""Finds a rank's log files in the records of a job's nodes. The agent, the supervisor and the CLI do it alike."""

from __future__ import annotations

from collections.abc import Iterable

from nccl_supervisor.proto.v1.node_record_pb2 import LogFile, NodeRecord, Seat

OWN_LOG = "supervisor.txt"  # Tools that gather torchrun's `*.log` would take it for a worker's.
ATTEMPT_FOLDER = "/attempt_{attempt}/"
RANK_FOLDER = "/{local_rank}/"
MAX_PIECE_BYTES = 256 << 10


def seat_of(records: Iterable[NodeRecord], attempt: int, rank: int) -> tuple[NodeRecord, Seat] | None:
    for record in records:
        for seat in record.seats:
            if seat.first_attempt <= attempt <= seat.last_attempt and 0 <= rank - seat.first_rank < seat.ranks:
                return record, seat
    return None


def files_of(records: Iterable[NodeRecord], attempt: int, rank: int, *, own_log: bool = False) -> list[LogFile]:
    """The rank's stdout and stderr, as far as they go to files, or else the log of its launcher."""
    if (found := seat_of(records, attempt, rank)) is None:
        return []
    record, seat = found
    if own_log:
        path = f"{record.log_folder}/{OWN_LOG}"
        return [LogFile(rank=rank, stream=LogFile.LAUNCHER, node=record.name, path=path)] if record.log_folder else []
    local_rank = rank - seat.first_rank
    return [
        LogFile(
            rank=rank,
            stream=pattern.stream,
            node=record.name,
            path=pattern.path.replace(ATTEMPT_FOLDER, f"/attempt_{attempt}/").replace(RANK_FOLDER, f"/{local_rank}/"),
            shared=pattern.shared,
            start=pattern.start,
        )
        for pattern in seat.logs
        if local_rank in pattern.local_ranks
    ]


def distinct(files: Iterable[LogFile]) -> list[LogFile]:
    """Both streams, and several ranks, may share one file."""
    first: dict[tuple[str, str], LogFile] = {}
    for file in files:
        first.setdefault((file.node, file.path), file)
    return list(first.values())
