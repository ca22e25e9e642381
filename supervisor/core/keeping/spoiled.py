"""The snapshots, and the steps in --keep-dir, that were taken after a fault which made no noise."""

from __future__ import annotations

from nccl_supervisor.proto.v1.job_state_pb2 import KeptPast

_MOST_RANGES = 8  # Older ones are of steps that the folder has long deleted.


def mark(past: KeptPast, *, clean_id: int, last_id: int, why: KeptPast.Ban.ValueType) -> None:
    """What the attempt began from is older than its fault, even if no snapshot of its own is known to be."""
    above = max(clean_id, past.superseded_below)
    if above < last_id and not (why_is(past, above + 1) and why_is(past, last_id)):
        past.spoiled.add(above=above, up_to=last_id, why=why)
        del past.spoiled[:-_MOST_RANGES]


def why_is(past: KeptPast, snapshot_id: int) -> KeptPast.Ban.ValueType:
    return next((each.why for each in past.spoiled if each.above < snapshot_id <= each.up_to), KeptPast.NO_BAN)
