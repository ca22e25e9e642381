"""The phases of a job, and every move between them. `Lifecycle` makes no move that is not in this table.

One phase stands apart. A supervisor that takes a job over is RECOVERING until the nodes have had time to report. It
decides nothing meanwhile, and then goes on in the phase of the latest state that it was given. That is also the one way
out of ENDED: a job that failed because all its nodes were lost is taken over again when one of them returns.
"""

from __future__ import annotations

import enum
import functools
from typing import TypeAlias

from nccl_supervisor.proto.v1.job_state_pb2 import JobState
from nccl_supervisor.proto.v1.report_pb2 import Report

Phase: TypeAlias = JobState.Phase.ValueType

WAITING = JobState.WAITING  # For enough nodes.
STARTING = JobState.STARTING  # Some rank has no process yet.
RUNNING = JobState.RUNNING
FENCING = JobState.FENCING  # Workers finish any save under way, and then run no more user code.
SAVING = JobState.SAVING  # Workers have been signalled, and end in their own time.
KILLING = JobState.KILLING
BACKOFF = JobState.BACKOFF
ENDED = JobState.ENDED
RECOVERING = JobState.RECOVERING

LIVE = (STARTING, RUNNING)
STOPPING = (FENCING, SAVING, KILLING)
BETWEEN_ATTEMPTS = (WAITING, BACKOFF)


class Trigger(enum.Enum):
    """What moves a job to another phase. The values label the diagram in docs/architecture.md."""

    NODES_READY = "enough nodes are ready"
    WORKERS_STARTED = "every rank has a process"
    INTERRUPTED = "verdict, operator's restart or new node"
    STOP = "signal or operator's stop"
    NOTHING_TO_FENCE = "ranks have finished, moved on or are out of reach"
    FENCE_OVER = "all are fenced, or deadline"
    RETRY = "all have ended, restart now"
    RETRY_LATER = "all have ended, restart later"
    JOB_OVER = "no attempt follows"
    DELAY_OVER = "the delay has passed"


TRANSITIONS: dict[tuple[Phase, Trigger], Phase] = {
    (source, trigger): target
    for sources, trigger, target in [
        ([WAITING], Trigger.NODES_READY, STARTING),
        ([STARTING], Trigger.WORKERS_STARTED, RUNNING),
        ([STARTING, RUNNING], Trigger.INTERRUPTED, FENCING),
        ([STARTING, RUNNING], Trigger.STOP, SAVING),
        ([STARTING, RUNNING], Trigger.NOTHING_TO_FENCE, KILLING),
        ([FENCING], Trigger.FENCE_OVER, KILLING),
        ([SAVING, KILLING], Trigger.RETRY, WAITING),
        ([SAVING, KILLING], Trigger.RETRY_LATER, BACKOFF),
        ([SAVING, KILLING, WAITING, BACKOFF], Trigger.JOB_OVER, ENDED),
        ([BACKOFF], Trigger.DELAY_OVER, WAITING),
    ]
    for source in sources
}

# An ended job is reported by how it ended.
REPORTED_AS: dict[Phase, Report.State.ValueType] = {
    **dict.fromkeys([*BETWEEN_ATTEMPTS, RECOVERING], Report.WAITING),
    STARTING: Report.STARTING,
    RUNNING: Report.RUNNING,
    **dict.fromkeys(STOPPING, Report.STOPPING),
}


def after(phase: Phase, trigger: Trigger) -> Phase:
    if (phase, trigger) not in TRANSITIONS:
        raise AssertionError(f"a job that is {JobState.Phase.Name(phase)} has no move for {trigger.name}")
    return TRANSITIONS[phase, trigger]


@functools.cache  # It is asked for at each event.
def move_text(before: Phase, now: Phase) -> str:
    return " -> ".join(JobState.Phase.Name(phase) for phase in dict.fromkeys([before, now]))
