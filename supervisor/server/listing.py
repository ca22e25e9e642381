"""A job as one entry of a list."""

from __future__ import annotations

from nccl_supervisor.proto.v1.report_pb2 import RankStatus, Report
from nccl_supervisor.proto.v1.supervisor_pb2 import JobEntry


def entry_of(report: Report, *, running: bool = False) -> JobEntry:
    unreachable = bool(report.ranks) and all(rank.state == RankStatus.UNREACHABLE for rank in report.ranks)
    return JobEntry(
        id=report.id,
        job=report.job,
        script=report.script,
        started_at=report.started_at,
        running=running,
        deserted=running and unreachable,
        described=True,
        state=report.state,
        exit_status=report.exit_status if report.HasField("exit_status") else None,
        ending_cause=report.ending_cause,
        updated_at=report.updated_at,
        rank_count=len(report.ranks),
        restarts=report.restarts,
        incident_count=len(report.incidents),
        lost_s=report.lost_s,
        probably_repeated_s=report.probably_repeated_s,
        gpu_hours=report.gpu_hours,
        lost_gpu_hours=report.lost_gpu_hours,
    )


def script_in_name(name: str, job_id: str) -> str:
    """A job that was given no name has its script's, and the start of its id. Empty for any other job."""
    suffix = f"-{job_id[:4]}"
    return name.removesuffix(suffix) if name.endswith(suffix) else ""
