"""The words for ranks that issued different collectives."""

from __future__ import annotations

from collections.abc import Sequence

from nccl_supervisor.proto.text import plain, ranks_text, tensors_text
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import Snapshot
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description

_OP_HINT = (
    "Every rank must issue the same collectives in one order. "
    "Look for uneven data, a skipped step, or a collective under `if rank == 0`."
)
_DDP_HINT = "A forward pass through the DDP wrapper is a collective. To evaluate on one rank, call `model.module`."
_SIZE_HINT = "The tensors must agree in size and dtype. Look for a branch or a module that only some ranks run."
_RAISED_HINT = "Fix the exception. A collective in `finally` or `except` runs on the failing rank alone."


def mismatch(reason: reasons.Mismatch, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    sides = reason.sides
    usual, odd = sides[:2]
    ops = {plain(side.entry.op) for side in sides if side.entry}

    def called(side: reasons.Side) -> str:
        if side.entry is None:
            return f"{min(ops)} on a smaller tensor"
        return f"{min(ops)} on {tensors_text(side.entry)}" if len(ops) == 1 else plain(side.entry.op)

    summary = f"{phrases.who(snapshot, odd.ranks)} called {called(odd)}"
    summary += f" as #{reason.seq} of {phrases.group_name(reason.group, reason.members)}"
    summary += f", where {ranks_text(usual.ranks)} called {called(usual)}"
    details = [_side_line(snapshot, side, called(side)) for side in [*sides[1 : phrases.MAX_SIDES], usual]]
    if aborted := reason.aborted_by_gloo:
        details.append(f"{ranks_text(aborted)} died of SIGABRT there, as Gloo does when it is sent too much")
    raised = phrases.handling_lines(snapshot, ranks)
    ddp_buffers = "broadcast" in ops and reason.in_ddp_forward
    hint = _RAISED_HINT if raised else _DDP_HINT if ddp_buffers else _SIZE_HINT if len(ops) == 1 else _OP_HINT
    return Description(summary, details + raised, hint)


def _side_line(snapshot: Snapshot, side: reasons.Side, called: str) -> str:
    some, site = phrases.by_site(snapshot, side.ranks, side.entry)[0]
    view = snapshot.ranks[some[0]]
    called_there = view.call or view.exited or (side.entry and side.entry.site.file)
    link = "" if called_there or not site else f" and {phrases.verb(some, 'stands', 'stand')}"
    return f"{ranks_text(some)} called {called}{link}{site}"
