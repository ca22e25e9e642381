"""The words for ranks that issued different collectives."""

from __future__ import annotations

from collections.abc import Sequence

from nccl_supervisor.proto.text import collective_text, count_text, plain, ranks_text, site_text, tensors_text
from nccl_supervisor.supervisor.core.diagnosis import reasons
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.wording import phrases
from nccl_supervisor.supervisor.core.wording.phrases import Description

_ABORTED = "{} died of SIGABRT there, as Gloo does when it is sent too much"
_OP_HINT = (
    "Every rank must issue the same collectives in one order. "
    "Look for uneven data, a skipped step, or a collective under `if rank == 0`."
)
_DDP_HINT = "A forward pass through the DDP wrapper is a collective. To evaluate on one rank, call `model.module`."
_SIZE_HINT = "The tensors must agree in size and dtype. Look for a branch or a module that only some ranks run."
_ROOT_HINT = "Every rank must name the same source or destination, by its global rank."
_SPLITS_HINT = "What one rank sends to another must be what that one expects. Exchange the sizes first."
_STATE_HINT = "Gathering a sharded state is a collective. Call it on every rank, and only write the file on one."
_RAISED_HINT = "Fix the exception. A collective in `finally` or `except` runs on the failing rank alone."


def mismatch(reason: reasons.Mismatch, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    sides = reason.sides
    usual, odd = sides[:2]
    ops = {plain(side.entry.op) for side in sides if side.entry}
    by_root = len(ops) == 1 and usual.entry and odd.entry and usual.entry.inputs == odd.entry.inputs
    by_root = by_root or (ops <= {"gather", "scatter"} and len(ops) == 1 and odd.entry is not None)

    def called(side: reasons.Side) -> str:
        if by_root and side.entry and side.entry.HasField("root"):
            return f"{min(ops)} {'to' if ops & {'reduce', 'gather'} else 'from'} rank {side.entry.root}"
        if side.entry is None:
            return f"{min(ops)} on a smaller tensor"
        return f"{min(ops)} on {tensors_text(side.entry)}" if len(ops) == 1 else plain(side.entry.op)

    summary = f"{phrases.who(snapshot, odd.ranks)} called {called(odd)}"
    summary += f" as #{reason.seq} of {phrases.group_name(reason.group, reason.members)}"
    summary += f", where {ranks_text(usual.ranks)} called {called(usual)}"
    details = [_side_line(snapshot, side, called(side)) for side in [*sides[1 : phrases.MAX_SIDES], usual]]
    if aborted := reason.aborted_by_gloo:
        details.append(_ABORTED.format(ranks_text(aborted)))
    raised = phrases.handling_lines(snapshot, ranks)
    ddp_buffers = "broadcast" in ops and reason.in_ddp_forward
    hint = _RAISED_HINT if raised else _DDP_HINT if ddp_buffers else _SIZE_HINT if len(ops) == 1 else _OP_HINT
    if not raised and by_root:
        hint = _ROOT_HINT
    elif not raised and _gathers_state(snapshot.ranks[odd.ranks[0]]):
        hint = _STATE_HINT
    return Description(summary, details + raised, hint)


def unequal_splits(reason: reasons.UnequalSplits, ranks: Sequence[int], snapshot: Snapshot) -> Description:
    first, transfers = reason.transfers[0], reason.transfers
    group = phrases.group_name(reason.group, reason.members)
    if reason.sender_known:
        summary = f"{_transfer_text(first, snapshot)}, in {collective_text(reason.entry)} of {group}"
        details = [_transfer_text(each, snapshot) for each in transfers[1 : phrases.MAX_SIDES]]
    else:
        senders = ranks_text(each.sender for each in transfers)
        summary = (
            f"{phrases.who(snapshot, ranks)} expected less than one of {senders} sent it, in an all_to_all of {group}"
        )
        details = []
    if reason.returned:
        details += (
            [f"rank {first.sender} called it at {site_text(reason.entry.site)}"] if reason.entry.site.file else []
        )
        return Description(summary, details, _SPLITS_HINT)
    details += [f"{ranks_text(some)} called it{site}" for some, site in phrases.by_site(snapshot, ranks, reason.entry)]
    if first.expected is None:
        details.append(_ABORTED.format(f"rank {first.receiver}"))
    return Description(summary, details, _SPLITS_HINT)


def _transfer_text(transfer: reasons.Transfer, snapshot: Snapshot) -> str:
    sent = f"{phrases.who(snapshot, [transfer.sender])} sent {count_text(transfer.sent, 'element')}"
    expected = "fewer" if transfer.expected is None else transfer.expected
    return f"{sent} to rank {transfer.receiver}, which expected {expected}"


def _gathers_state(view: RankView) -> bool:
    stacks = view.seen.dumped_stacks or (view.look.stacks if view.look else [])
    return any("state_dict" in frame.function for stack in stacks[:1] for frame in stack.frames)


def _side_line(snapshot: Snapshot, side: reasons.Side, called: str) -> str:
    some, site = phrases.by_site(snapshot, side.ranks, side.entry)[0]
    view = snapshot.ranks[some[0]]
    called_there = view.call or view.exited or (side.entry and side.entry.site.file)
    link = "" if called_there or not site else f" and {phrases.verb(some, 'stands', 'stand')}"
    return f"{ranks_text(some)} called {called}{link}{site}"
