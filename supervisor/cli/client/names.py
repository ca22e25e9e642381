"""Which job a user means: by its id, its name, its script's name, or the start of one of those."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

import click

from nccl_supervisor.proto.v1.supervisor_pb2 import JobEntry
from nccl_supervisor.supervisor.server.listing import script_in_name

_LEAST_OF_AN_ID = 4  # Fewer hex digits would pass for the start of a name.
_MAX_CHOICES = 8


def meant(typed: str, jobs: Sequence[JobEntry]) -> JobEntry | None:
    """A whole name wins over a prefix even if its job has ended, so `stop train` never stops `train2`."""
    script = PurePath(typed).stem if typed.endswith(".py") else typed
    fitting = (
        [job for job in jobs if typed in (job.id, job.job)]
        or [job for job in jobs if script and script == script_of(job)]
        or _by_prefix(typed, jobs)
    )
    return max(fitting, key=liveliness, default=None)


def liveliness(job: JobEntry) -> tuple[bool, bool, float]:
    return job.running, not job.deserted, job.started_at


def script_of(job: JobEntry) -> str:
    return job.script or script_in_name(job.job, job.id)


def _by_prefix(typed: str, jobs: Sequence[JobEntry]) -> list[JobEntry]:
    """It is unique if one whole name would fit all the jobs that it fits."""
    named: dict[str, dict[str, JobEntry]] = defaultdict(dict)
    for job in jobs:
        for name in (job.job, script_of(job), job.id if len(typed) >= _LEAST_OF_AN_ID else ""):
            if name and name.startswith(typed):
                named[name][job.id] = job
    fitting = {job.id: job for alike in named.values() for job in alike.values()}
    if fitting and all(len(alike) < len(fitting) for alike in named.values()):
        names = list(dict.fromkeys(job.job for job in sorted(fitting.values(), key=liveliness, reverse=True)))
        choices = ", ".join(names[:_MAX_CHOICES]) + ", ..." * (len(names) > _MAX_CHOICES)
        raise click.UsageError(f"{typed} fits several jobs. Give more of the name: {choices}")
    return list(fitting.values())
