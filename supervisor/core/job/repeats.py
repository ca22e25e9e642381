"""Counts how often in a row a job has failed in the same way, with no progress between.

A job may be ended on this count, so whatever may have been progress counts as progress.
"""

from __future__ import annotations

import re

from nccl_supervisor.proto.v1.job_state_pb2 import Repeats
from nccl_supervisor.proto.v1.observation_pb2 import Error
from nccl_supervisor.supervisor.core.diagnosis.signature import signature
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict

# A server or a disk that is down may well be back for the next attempt. These are the usual libraries' names for that.
_OUTAGE_TYPE = re.compile(
    r"Connect|Timeout|Network|Disconnected|BrokenPipe|IncompleteRead|ChunkedEncoding|NameResolution|MaxRetry|gaierror"
    r"|(URL|HTTP|HTTPStatus|SSL\w*|Protocol|Proxy|Rpc)Error"
)
_OUTAGE_MESSAGE = re.compile(
    r"Connection (refused|reset|timed out|aborted)|Network is (unreachable|down)|No route to host|Host is down"
    r"|in name resolution|Input/output error|Stale file handle|Transport endpoint is not connected"
)
_SAVE = re.compile(r"save", re.IGNORECASE)
# One attempt starts warm and another cold, and a cache fills.
_TIME_SLACK_S = 60.0
_TIME_SLACK_SHARE = 0.25


def count(past: Repeats, verdict: Verdict, snapshot: Snapshot, lasted_s: float) -> int:
    """Brings `past` up to date with the fault that ends an attempt. Returns 0 for a fault that does not count."""
    views = snapshot.ranks
    culprit = views[verdict.ranks[0]] if verdict.ranks else None
    this = _how_far(culprit or views[0], snapshot, lasted_s)
    this.fault = signature(verdict.kind, culprit)
    if not this.fault or verdict.hardware_like or (culprit and culprit.error and _is_outage(culprit.error)):
        if _came_further(this, past):
            past.Clear()
        return 0
    this.count = 1
    if this.fault == past.fault and not _came_further(this, past):
        if _is_same_place(this, past):
            this.count = past.count + 1 + past.may_be_second
        else:
            this.may_be_second = past.count == 1
    past.CopyFrom(this)
    return this.count


def _is_outage(error: Error) -> bool:
    return error.origin != Error.OWN or bool(_OUTAGE_TYPE.search(error.type) or _OUTAGE_MESSAGE.search(error.message))


def _how_far(view: RankView, snapshot: Snapshot, lasted_s: float) -> Repeats:
    """By the rank at fault: whether its peers finish that step is a matter of chance."""
    keeping = view.seen.keeping
    step = keeping.step if keeping.HasField("first_step") else None
    this = Repeats(step=step, collectives=view.seen.heartbeat.collectives, lasted_s=lasted_s)
    this.counters = view.look.counters if view.look else 0
    # We see a save begin. One that fails, as on a full disk, has saved nothing.
    failed_in_save = view.site is not None and _SAVE.search(f"{view.site.function} {view.site.source}")
    this.saved = not failed_in_save and any(
        each.seen.saves.HasField("since_last_s") for each in snapshot.ranks.values()
    )
    return this


def _came_further(this: Repeats, past: Repeats) -> bool:
    if this.HasField("step") and past.HasField("step"):
        return this.step > past.step
    return this.saved or this.collectives > past.collectives or this.lasted_s > past.lasted_s + _slack_s(past)


def _is_same_place(this: Repeats, past: Repeats) -> bool:
    """Without steps, an attempt may have begun at a checkpoint that we never saw written, and so have come further."""
    if this.HasField("step") and past.HasField("step"):
        return True
    is_alike = (this.collectives, this.counters) == (past.collectives, past.counters)
    return is_alike and this.lasted_s >= past.lasted_s - _slack_s(past)


def _slack_s(past: Repeats) -> float:
    return _TIME_SLACK_S + _TIME_SLACK_SHARE * past.lasted_s
