"""`mismatch`: ranks are stuck, or have failed, at one sequence number of a group with different collectives."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterator

from nccl_supervisor.proto.text import plain, ranks_text, tensors_text
from nccl_supervisor.proto.v1.observation_pb2 import Collective, Error, Group, Look
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core import phrases
from nccl_supervisor.supervisor.core.rules import crash
from nccl_supervisor.supervisor.core.snapshot import RankView, Snapshot, is_p2p
from nccl_supervisor.supervisor.core.verdict import Verdict
from nccl_supervisor.supervisor.core.waits import Wait, Waits

# Gather, scatter and all-to-all differ from rank to rank by right.
_SAME_SIZE_EVERYWHERE = {"all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"}
# After an error on Gloo, the collectives behind the bad one fail with it.
_LOOK_BACK = 8

_OP_HINT = "Every rank must issue the same collectives in one order. Look for uneven data, a skipped step, or a "
_OP_HINT += "collective under `if rank == 0`."
_DDP_HINT = "A forward pass through the DDP wrapper is a collective. To evaluate on one rank, call `model.module`."
_SIZE_HINT = "The tensors must agree in size and dtype. Look for a branch or a module that only some ranks run."
_RAISED_HINT = "Fix the exception. A collective in `finally` or `except` runs on the failing rank alone."


def find(snapshot: Snapshot, waits: Waits) -> Verdict | None:
    for wait, group, seq in _suspect_places(snapshot, waits):
        views = [snapshot.ranks[rank] for rank in sorted(wait.members)]
        entries = {view.rank: entry for view in views if (entry := _entry(view, group, seq))}
        # Survivors of a crash go their own ways, and their collectives then differ.
        if any(crash.has_crashed(view) and crash.is_beyond_doubt(view) and view.rank not in entries for view in views):
            continue
        if len(sides := _sides(entries)) > 1:
            absent = sum(view.rank not in entries and not view.exited for view in views)
            return _verdict(snapshot, f"#{seq} of {phrases.group_name(group, wait.members)}", entries, sides, absent)
    return None


def _suspect_places(snapshot: Snapshot, waits: Waits) -> Iterator[tuple[Wait, Group, int]]:
    for wait in sorted(
        [*waits.all, *waits.unconfirmed], key=lambda each: each.collective.seq if each.collective else 0
    ):
        if wait.collective and wait.group and not is_p2p(wait.collective):
            views = [snapshot.ranks[rank] for rank in wait.waiters]
            last = wait.collective.seq
            if any(view.error for view in views):
                yield from ((wait, wait.group, seq) for seq in range(max(last - _LOOK_BACK, 1), last + 1))
            elif wait.collective.state != Collective.UNKNOWN or any(_is_blocked(view) for view in views):
                yield wait, wait.group, last


def _is_blocked(view: RankView) -> bool:
    return view.look is not None and view.look.blocked == Look.YES


def _entry(view: RankView, group: Group, seq: int) -> Collective | None:
    entry = view.entry((group.backend, group.name), seq) if view.placed else None
    if entry is None or entry.state == Collective.CONNECTING or entry.op == "coalesced":
        return None
    cleaning_up = view.is_victim and view.error is not None and view.error.failed_again
    cleaning_up |= (
        view.error is None and view.handling is not None and view.handling.origin != Error.OWN and bool(view.unfinished)
    )
    return None if cleaning_up and entry == phrases.last_collective(view) else entry


def _sides(entries: dict[int, Collective]) -> list[list[int]]:
    """The ranks that agree with each other, the largest side first."""
    ops = {entry.op for entry in entries.values()}
    by_size = len(ops) == 1 and ops <= _SAME_SIZE_EVERYWHERE
    sides: dict[object, list[int]] = defaultdict(list)
    for rank, entry in entries.items():
        elements = sum(math.prod(tensor.sizes) for tensor in entry.inputs)
        dtypes = frozenset(tensor.dtype for tensor in entry.inputs)
        sides[(elements, dtypes) if by_size else entry.op.removesuffix("_coalesced")].append(rank)
    return sorted(sides.values(), key=lambda ranks: (-len(ranks), ranks))


def _verdict(
    snapshot: Snapshot, place: str, entries: dict[int, Collective], sides: list[list[int]], absent: int
) -> Verdict:
    tie = len(sides[0]) == len(sides[1])
    ranks = sorted(rank for side in (sides if tie else sides[1:]) for rank in side)
    same_op = len({entry.op for entry in entries.values()}) == 1

    def called(side: list[int]) -> str:
        entry = entries[side[0]]
        return f"{plain(entry.op)} on {tensors_text(entry)}" if same_op else plain(entry.op)

    odd, usual = sides[1], sides[0]
    summary = f"{phrases.who(snapshot, odd)} called {called(odd)} as {place}"
    summary += f", where {ranks_text(usual)} called {called(usual)}"
    details = []
    for side in [*sides[1:], usual][-phrases.MAX_SIDES :]:
        some, site = phrases.by_site(snapshot, side)[0]
        details.append(
            f"{ranks_text(some)} called {called(side)} and {phrases.verb(some, 'is', 'are')}{site or ' gone'}"
        )
    raised = phrases.handling_lines(snapshot, ranks)
    ddp_buffers = any(entries[rank].op == "broadcast" and _in_ddp_forward(snapshot.ranks[rank]) for rank in ranks)
    hint = _RAISED_HINT if raised else _DDP_HINT if ddp_buffers else _SIZE_HINT if same_op else _OP_HINT
    # Members that have yet to arrive could still turn the minority into the majority.
    decided = absent == 0 or len(sides[0]) - len(sides[1]) > absent
    return Verdict(Incident.MISMATCH, ranks, summary, [*details, *raised], hint, proved=decided)


def _in_ddp_forward(view: RankView) -> bool:
    frames = view.look.stacks[0].frames if view.look and view.look.stacks else ()
    return any(frame.function == "_pre_forward" and frame.file.endswith("parallel/distributed.py") for frame in frames)
