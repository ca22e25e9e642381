"""Turns the Flight Recorder's entries into collectives. No torch here: entries go in, messages come out."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from typing import Any

from nccl_supervisor.ncclext.messages import Collective, Tensor

Entry = dict[str, Any]

_MAX_TENSORS = 16
_PEER = re.compile(r"(?:->|<-)(\d+)$")
_OPS = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "allreduce_coalesced": "all_reduce_coalesced",
    "ALLREDUCE_coalesced": "all_reduce_coalesced",
    "ALLGATHER_coalesced": "all_gather_coalesced",
    "all_gather_into_tensor_coalesced": "all_gather_coalesced",
    "REDUCE_SCATTER_coalesced": "reduce_scatter_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_coalesced",
}


def batches(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Split one group's entries into units of work, the entry that tells the unit's state last.

    NCCL records each part of a coalesced batch, and then the batch, without sizes. The parts are never
    retired: taken alone they would look stuck for ever.
    """
    units: list[list[Entry]] = []
    for entry in entries:
        unit = [entry]
        if entry["profiling_name"].endswith("coalesced") and not entry["input_sizes"]:
            while units and _is_part(units[-1], unit):
                unit.insert(0, units.pop()[0])
        units.append(unit)
    return units


def _is_part(earlier: list[Entry], batch: list[Entry]) -> bool:
    part, closing = earlier[0], batch[-1]
    same_number = all(part[key] == closing[key] for key in ("collective_seq_id", "p2p_seq_id"))
    return len(earlier) == 1 and not part["retired"] and same_number


def is_finished(unit: list[Entry]) -> bool:
    return bool(unit[-1]["retired"]) or unit[-1]["state"] == "completed"


def collective(unit: list[Entry], members: Sequence[int], *, timing: bool, blocking_wait: bool) -> Collective:
    last, parts = unit[-1], unit[:-1] or unit
    backend, _, name = last["profiling_name"].partition(":")
    peers: dict[str, list[int]] = {"send": [], "recv": []}
    for part in parts:
        direction, _, route = part["profiling_name"].partition(":")[2].partition(" ")
        if direction in peers and (peer := _PEER.search(route)) and int(peer[1]) < len(members):
            peers[direction].append(members[int(peer[1])])
    is_p2p = any(part["is_p2p"] for part in parts)
    op = "batch_isend_irecv" if is_p2p and len(unit) > 1 else name.partition(" ")[0]
    return {
        "backend": backend,
        "group": last["process_group"][0],
        "seq": last["p2p_seq_id" if is_p2p else "collective_seq_id"],
        "op": _OPS.get(op, op),
        "inputs": _tensors(parts, "input"),
        "outputs": _tensors(parts, "output"),
        "state": _state(unit, timing=timing and backend == "nccl", blocking_wait=blocking_wait and backend == "nccl"),
        "duration_ms": last.get("duration_ms"),
        "sends_to": peers["send"],
        "receives_from": peers["recv"],
        "issued_at": last["time_created_ns"] / 1e9,
        "site": last.get("site"),
        "issued_by": last.get("issued_by"),
    }


def _state(unit: list[Entry], *, timing: bool, blocking_wait: bool) -> str:
    if blocking_wait:
        return "UNKNOWN"
    if is_finished(unit):
        return "FINISHED"
    return "QUEUED" if timing and unit[-1]["state"] == "scheduled" else "RUNNING"


def _tensors(parts: list[Entry], side: str) -> list[Tensor]:
    pairs = [pair for part in parts for pair in zip(part[f"{side}_sizes"], part[f"{side}_dtypes"], strict=False)]
    return [{"sizes": sizes, "dtype": dtype} for sizes, dtype in pairs[:_MAX_TENSORS]]
