"""Collectives as a timeline, in the Chrome trace format that Perfetto opens.

Each rank is a process, and each of its groups a thread. The recorder gives us the time at which a collective was
issued and how long the GPU took, but not when the GPU began. So a slice starts at the issue, and slices may overlap.
Perfetto takes overlapping slices of one thread for nested calls, or drops them, so a group gets as many as it needs.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from nccl_supervisor.proto.text import plain, tensors_text
from nccl_supervisor.proto.v1.observation_pb2 import Collective, RankObservation
from nccl_supervisor.proto.v1.supervisor_pb2 import Inspection

Event = dict[str, Any]


def document(inspection: Inspection, nodes: Mapping[int, str], last: int | None) -> dict[str, Any]:
    chosen = [(seen, seen.look.collectives[-last if last else 0 :]) for seen in inspection.ranks]
    origin = min((each.issued_at for _, collectives in chosen for each in collectives), default=0.0)
    events: list[Event] = []
    for seen, collectives in chosen:
        if collectives:
            # Perfetto keeps 0 for the kernel, and wants no two threads of one id. The count of events gives both.
            events += _rank(seen, collectives, nodes.get(seen.rank), origin, first_id=len(events) + 1)
    about = {"job": inspection.job, "attempt": inspection.attempt, "origin_unix_s": origin}
    return {"traceEvents": events, "displayTimeUnit": "ms", "otherData": about}


def _rank(
    seen: RankObservation, collectives: Sequence[Collective], node: str | None, origin: float, first_id: int
) -> Iterator[Event]:
    name = f"rank {seen.rank}" + (f" on {plain(node)}" if node else "")
    yield {"ph": "M", "name": "process_name", "pid": first_id, "args": {"name": name}}
    yield {"ph": "M", "name": "process_sort_index", "pid": first_id, "args": {"sort_index": seen.rank}}
    lanes: list[str] = []
    free_at_us: list[int] = []
    for collective in sorted(collectives, key=lambda each: each.issued_at):
        group = plain(f"{collective.backend} group {collective.group}")
        start_us = round((collective.issued_at - origin) * 1e6)
        lane = next((n for n, each in enumerate(lanes) if each == group and free_at_us[n] <= start_us), len(lanes))
        place = {"pid": first_id, "tid": first_id + 1 + lane}
        if lane == len(lanes):
            lanes.append(group)
            free_at_us.append(0)
            yield {"ph": "M", "name": "thread_name", **place, "args": {"name": group}}
        timed = collective.HasField("duration_ms")
        duration_us = max(round(collective.duration_ms * 1000), 1) if timed else 0
        free_at_us[lane] = start_us + duration_us
        shape = {"ph": "X", "dur": duration_us} if timed else {"ph": "i", "s": "t"}
        yield {**shape, **place, "ts": start_us, **_label(collective)}


def _label(collective: Collective) -> Event:
    state = Collective.State.Name(collective.state).lower()
    over = collective.state in (Collective.FINISHED, Collective.UNKNOWN)
    facts = {
        "seq": collective.seq,
        "state": state,
        "inputs": tensors_text(collective),
        "outputs": tensors_text(collective, outputs=True),
        "sends_to": list(collective.sends_to),
        "receives_from": list(collective.receives_from),
    }
    name = plain(f"{collective.op} #{collective.seq}") + ("" if over else f" ({state})")
    return {"name": name, "cat": plain(collective.backend), "args": facts}
