"""`mismatch`: ranks are stuck, or have failed, at one sequence number of a group with different collectives."""

from __future__ import annotations

import math
import re
import signal
from collections.abc import Iterator
from dataclasses import dataclass

from nccl_supervisor.proto.v1.observation_pb2 import Collective, Error, Frame, Group, Look, Stack
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.diagnosis.reasons import Mismatch, Side
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot, is_p2p, members
from nccl_supervisor.supervisor.core.diagnosis.verdict import Verdict
from nccl_supervisor.supervisor.core.diagnosis.waits import Waits
from nccl_supervisor.supervisor.core.rules import crash, splits

# Gather, scatter and all-to-all differ from rank to rank by right.
_SAME_SIZE_EVERYWHERE = {"all_reduce", "broadcast", "reduce", "all_gather", "reduce_scatter"}
_DTYPE_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}
_LOOK_BACK = 32
_MAX_SPLITS = 128  # Workers send none for a larger group.
_COLLECTIVE_CODE = re.compile(r"/torch/(distributed|autograd|nn/parallel)/")
_HANDLE_WAIT = re.compile(r"\.wait\(|wait_tensor")
# The frames between a functional collective, as DTensor and torch.compile issue them, and its wait in C++.
_DISPATCH_CODE = re.compile(r"/torch/(_ops\.py|_library/|_compile\.py|_dynamo/eval_frame\.py)")


@dataclass(frozen=True)
class _Place:
    """A group, and the last sequence number that is worth comparing."""

    group: Group
    members: frozenset[int]
    seq: int


def find(snapshot: Snapshot, waits: Waits, *, look_back: bool) -> Verdict | None:
    """Once the attempt is lost anyway, `look_back` finds the first disagreement, which may lie behind the trouble.

    On Gloo the collectives after the bad one fail with it. On NCCL the bad one may return with garbage, and an
    innocent rank then gets stuck or raises.
    """
    places = list(_places_of_waits(snapshot, waits))
    if look_back:
        places += _last_places(snapshot, [view for view in snapshot.ranks.values() if view.error])
    return _first_disagreement(snapshot, places, _LOOK_BACK if look_back else 0)


def find_in_last_words(snapshot: Snapshot) -> Verdict | None:
    """Every rank has ended well. If their last collectives disagreed, the user should know all the same."""
    return _first_disagreement(snapshot, _last_places(snapshot, list(snapshot.ranks.values())), _LOOK_BACK)


def _first_disagreement(snapshot: Snapshot, places: list[_Place], look_back: int) -> Verdict | None:
    for place in places:
        if look_back and place.group.HasField("launched"):
            continue  # One rank may have run a collective that another replayed, so their numbers differ by right.
        views = [snapshot.ranks[rank] for rank in sorted(place.members)]
        for seq in range(max(place.seq - look_back, 1), place.seq + 1):
            verdict = _compare_splits(snapshot, views, place, seq, lost=bool(look_back))
            if verdict := verdict or _compare(snapshot, views, place, seq):
                return verdict
    return None


def _compare_splits(
    snapshot: Snapshot, views: list[RankView], place: _Place, seq: int, *, lost: bool
) -> Verdict | None:
    """`lost` says that the attempt is over whatever we find."""
    group, among = place.group, place.members
    entries = (
        {view.rank: entry for view in views if (entry := _entry(view, group, seq))} if len(views) <= _MAX_SPLITS else {}
    )
    if not entries or not all(entry.op == "all_to_all" for entry in entries.values()):
        return None
    entry, wrong = next(iter(entries.values())), splits.between_ranks(among, entries)
    # The peers of an aborted rank may have got through that call, but not through the next.
    aborted = [view.rank for view in views if _was_aborted_by_gloo(view)] if seq >= place.seq - 1 else []
    if aborted:
        sent, suspects = splits.to_aborted(snapshot, among, entries, aborted[0], wrong)
        if len(suspects) == 1 or (len(among) == 2 and seq == place.seq and (suspects := sent)):
            return splits.verdict(group, among, entry, [*suspects, *wrong])
        if sent and not wrong and seq == place.seq:
            return splits.verdict(group, among, entry, sent, sender_known=False)
    # Gloo lets a short message through, so a job that waits for a late rank may well go on.
    harmless = group.backend == "gloo" and all(each.sent < (each.expected or 0) for each in wrong)
    return splits.verdict(group, among, entry, wrong) if wrong and (lost or not harmless) else None


def _compare(snapshot: Snapshot, views: list[RankView], place: _Place, seq: int) -> Verdict | None:
    group = place.group
    if seq < place.seq and any(_has_forgotten(view, group, seq) for view in views):
        return None  # The minority of those that remember may not be the minority.
    entries = {view.rank: entry for view in views if (entry := _entry(view, group, seq))}
    sides = _sides(entries)
    if sides and group.backend == "gloo" and (seq == place.seq or len(sides) > 1):
        _add_aborted(sides, [view.rank for view in views if _was_aborted_by_gloo(view)])
    # Survivors of a crash go their own ways, and their collectives then differ.
    left_out = (view for view in views if view.rank not in entries)
    if len(sides) < 2 or any(crash.has_crashed(view) and crash.is_certain(view) for view in left_out):
        return None
    sides.sort(key=lambda side: (-len(side.ranks), side.ranks))
    absent = sum(view.rank not in entries and not view.exited for view in views)
    return _verdict(snapshot, place, seq, sides, absent)


def _places_of_waits(snapshot: Snapshot, waits: Waits) -> Iterator[_Place]:
    for wait in sorted([*waits.all, *waits.unconfirmed], key=lambda each: each.seq):
        if wait.collective and wait.group and not is_p2p(wait.collective):
            known_stuck = wait.collective.state != Collective.UNKNOWN
            if known_stuck or any(_is_blocked(snapshot.ranks[rank]) for rank in wait.waiters):
                yield _Place(wait.group, wait.members, wait.seq)


def _last_places(snapshot: Snapshot, views: list[RankView]) -> list[_Place]:
    places: dict[object, _Place] = {}
    for view in views:
        for key, group in view.groups.items():
            among = members(group.members, len(snapshot.ranks))
            places.setdefault((key, among), _Place(group, among, group.issued))
    return list(places.values())


def _has_forgotten(view: RankView, group: Group, seq: int) -> bool:
    own = view.groups.get((group.backend, group.name))
    return own is not None and own.issued >= seq and view.entry((group.backend, group.name), seq) is None


def _is_blocked(view: RankView) -> bool:
    return view.look is not None and view.look.blocked == Look.YES


def _entry(view: RankView, group: Group, seq: int) -> Collective | None:
    entry = view.entry((group.backend, group.name), seq) if view.placed else None
    if entry and view.groups.get((group.backend, group.name), group).creation != group.creation:
        return None
    if entry is None or entry.state == Collective.CONNECTING or entry.op == "coalesced":
        return None
    return None if _is_cleaning_up(view) and entry == view.last_collective else entry


def _is_cleaning_up(view: RankView) -> bool:
    """It issued its last collective while handling the failure of another, so that one proves nothing."""
    if view.error:
        return view.error.origin != Error.OWN and view.error.failed_again
    return view.handling is not None and view.handling.origin != Error.OWN and bool(view.unfinished)


def _sides(entries: dict[int, Collective]) -> list[Side]:
    ops = {entry.op for entry in entries.values()}
    by_size = len(ops) == 1 and ops <= _SAME_SIZE_EVERYWHERE
    agreeing: dict[object, list[int]] = {}
    for rank, entry in entries.items():
        elements = sum(math.prod(tensor.sizes) for tensor in entry.inputs)
        dtypes = frozenset(tensor.dtype for tensor in entry.inputs)
        key = (elements, dtypes) if by_size else entry.op.removesuffix("_coalesced")
        agreeing.setdefault(key, []).append(rank)
    if len(agreeing) == 1 and len({entry.root for entry in entries.values() if entry.HasField("root")}) > 1:
        agreeing = {}
        for rank in (rank for rank, entry in entries.items() if entry.HasField("root")):
            agreeing.setdefault(entries[rank].root, []).append(rank)
    return [Side(entries[ranks[0]], ranks) for ranks in agreeing.values()]


def _was_aborted_by_gloo(view: RankView) -> bool:
    """Gloo's own thread aborts a process that is sent more than its tensor holds."""
    seen = view.seen
    if seen.exit.status != -signal.SIGABRT or not seen.died_in_native_thread or seen.heartbeat.error_handling:
        return False
    main, *others = [_innermost(stack) for stack in seen.dumped_stacks] or [Frame()]
    in_side_call = any(frame.file.endswith("/distributed_c10d.py") for frame in others)
    return in_side_call or bool(_COLLECTIVE_CODE.search(main.file) or _HANDLE_WAIT.search(main.source))


def _innermost(stack: Stack) -> Frame:
    return next((frame for frame in stack.frames if not _DISPATCH_CODE.search(frame.file)), Frame())


def _add_aborted(sides: list[Side], ranks: list[int]) -> None:
    if ranks and len(sides) == 1:
        sides.append(Side(None, ranks))
    elif ranks:
        smallest = min(sides, key=lambda side: _bytes(side.entry))
        sides[sides.index(smallest)] = Side(smallest.entry, sorted([*smallest.ranks, *ranks]))


def _bytes(entry: Collective | None) -> int:
    tensors = entry.inputs if entry else []
    return sum(math.prod(tensor.sizes) * _DTYPE_BYTES.get(tensor.dtype, 1) for tensor in tensors)


def _verdict(snapshot: Snapshot, place: _Place, seq: int, sides: list[Side], absent: int) -> Verdict:
    usual, odd = sides[:2]
    ranks = sorted(rank for side in (sides if len(usual.ranks) == len(odd.ranks) else sides[1:]) for rank in side.ranks)
    aborted = [rank for side in sides for rank in side.ranks if _was_aborted_by_gloo(snapshot.ranks[rank])]
    in_ddp_forward = _in_ddp_forward(snapshot.ranks[odd.ranks[0]], odd.entry)
    reason = Mismatch(place.group, place.members, seq, sides, aborted, in_ddp_forward)
    # Members that have yet to arrive could still turn the minority into the majority.
    decided = absent == 0 or len(usual.ranks) - len(odd.ranks) > absent
    return Verdict(Incident.MISMATCH, ranks, reason, proved=decided)


def _in_ddp_forward(view: RankView, entry: Collective | None) -> bool:
    frames = [entry.issued_by] if entry else []
    frames += view.look.stacks[0].frames[:1] if view.look and view.look.stacks else []
    return any(frame.file.endswith("/torch/nn/parallel/distributed.py") for frame in frames)
