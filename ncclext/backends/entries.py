"""Turns the Flight Recorder's entries into collectives. No torch here: entries go in, messages come out."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from nccl_supervisor.ncclext.shared.messages import Collective, Tensor

Entry = dict[str, Any]
Unit = list[Entry]  # One collective, or the entries of one batch. The last one tells its state.

_MAX_TENSORS = 16
_PEER = re.compile(r"(?:->|<-)(\d+)$")
_SAME_SIZE_EVERYWHERE = {"all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"}
_OPS = {
    "all_reduce_barrier": "barrier",
    "_all_gather_base": "all_gather",
    "_reduce_scatter_base": "reduce_scatter",
    "all_to_all_single": "all_to_all",
    "allreduce_coalesced": "all_reduce_coalesced",
    "ALLREDUCE_coalesced": "all_reduce_coalesced",
    "allgather_coalesced": "all_gather_coalesced",
    "ALLGATHER_coalesced": "all_gather_coalesced",
    "all_gather_into_tensor_coalesced": "all_gather_coalesced",
    "REDUCE_SCATTER_coalesced": "reduce_scatter_coalesced",
    "reduce_scatter_tensor_coalesced": "reduce_scatter_coalesced",
}


def by_group(entries: Iterable[Entry]) -> dict[str, dict[int, list[Entry]]]:
    """By the group's name, and then by `pg_id`, which grows with each group of that name."""
    found: dict[str, dict[int, list[Entry]]] = defaultdict(lambda: defaultdict(list))
    for entry in entries:
        found[entry["process_group"][0]][entry["pg_id"]].append(entry)
    return found


def closes_batch(entry: Entry) -> bool:
    return bool(entry["profiling_name"].endswith("coalesced")) and not entry["input_sizes"]


def is_finished(unit: Unit) -> bool:
    return bool(unit[-1]["retired"]) or unit[-1]["state"] == "completed"


def retire_overtaken(units: Sequence[Unit]) -> None:
    """Hooks never retire a call that has raised, so one that the script caught would look stuck for ever."""
    overtaken = False
    for unit in reversed(units):
        overtaken = overtaken or is_finished(unit)
        unit[-1]["retired"] = overtaken


def peers(unit: Unit, members: Sequence[int], direction: str) -> list[int]:
    """`direction` is "send" or "recv". A receive from any rank has no peer."""
    routes = (_name(part).partition(" ") for part in unit)
    found = (_PEER.search(route) for op, _, route in routes if op == direction)
    return [members[int(peer[1])] for peer in found if peer and int(peer[1]) < len(members)]


def collective(unit: Unit, members: Sequence[int], *, backend: str, state: str) -> Collective:
    last = unit[-1]
    parts = (unit[:-1] if closes_batch(last) else unit) or unit
    is_p2p = any(part["is_p2p"] for part in parts)
    return {
        "backend": backend,
        "group": last["process_group"][0],
        "seq": last["p2p_seq_id" if is_p2p else "collective_seq_id"],
        "op": "batch_isend_irecv" if is_p2p and len(unit) > 1 else op_of(last),
        "inputs": _tensors(parts, "input"),
        "outputs": _tensors(parts, "output"),
        "state": state,
        "duration_ms": last.get("duration_ms"),
        "sends_to": peers(parts, members, "send"),
        "receives_from": peers(parts, members, "recv"),
        "issued_at": last["time_created_ns"] / 1e9,
        "site": last.get("site"),
        "issued_by": last.get("issued_by"),
        "root": last.get("root"),
        "sends": last.get("sends", []),
        "expects": last.get("expects", []),
    }


def signature(unit: Unit) -> str:
    """What all members must agree on. Empty for a send or receive, and for a batch, whose parts may be those."""
    last = unit[-1]
    if len(unit) > 1 or last["is_p2p"] or closes_batch(last):
        return ""
    op = op_of(last)
    if op not in _SAME_SIZE_EVERYWHERE:
        return op
    # A rank without data often passes `torch.tensor([])`, whatever the dtype of the others' empty tensors.
    count = sum(map(math.prod, last["input_sizes"]))
    return f"{op} {count} {' '.join(sorted(set(last['input_dtypes']))) if count else ''}"


def _name(entry: Entry) -> str:
    return str(entry["profiling_name"]).partition(":")[2]


def op_of(entry: Entry) -> str:
    op = _name(entry).partition(" ")[0]
    if op == "all_gather" and len(set(map(tuple, entry["output_sizes"]))) > 1:
        return "uneven_all_gather"  # The ranks' inputs differ by right.
    return _OPS.get(op, op)


def _tensors(parts: Unit, side: str) -> list[Tensor]:
    pairs = [pair for part in parts for pair in zip(part[f"{side}_sizes"], part[f"{side}_dtypes"], strict=False)]
    return [{"sizes": sizes, "dtype": dtype} for sizes, dtype in pairs[:_MAX_TENSORS]]
