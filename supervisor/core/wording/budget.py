"""The words for a job's restarts: those that it gets, and those that it does not use."""

from __future__ import annotations

from nccl_supervisor.proto.text import count_text, duration_text
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec


def renewed(spec: JobSpec, left: int) -> str:
    health = f"the job has been healthy for {duration_text(spec.renew_after_s)} (--renew-after)"
    return f"{health}, so it has {count_text(left, 'restart')} left again"


def changed(max_restarts: int, left: int) -> str:
    return f"an operator has set --max-restarts to {max_restarts}, which leaves {count_text(left, 'restart')}"


def too_late(spec: JobSpec) -> str:
    return f"job {spec.name} is already ending, so more restarts would not be used"


def launcher_has_the_budget(spec: JobSpec) -> str:
    return (
        f"the restarts of job {spec.name} are its launcher's, since `supervisor agent` has no --max-restarts of its own"
    )


def repeats(count: int, spec: JobSpec) -> str:
    cure = (
        ""
        if spec.max_repeats or (spec.escorted and not spec.reruns_command)
        else " --max-repeats ends such a job early."
    )
    return f"{same_failure(count)}, which a restart seldom cures.{cure}"


def same_failure(count: int) -> str:
    return f"the same failure has come {count} times in a row with no progress between"


def asked_not_to_restart(rank: int, status: int) -> str:
    return f"rank {rank} exited with status {status}, which --no-restart-status lists"
