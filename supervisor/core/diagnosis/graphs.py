"""Who waits for whom in collectives that a CUDA graph replays. The recorder holds none of those.

A rank that stands at a sync with its GPU waits if it has launched more of a group's collectives than another member.
If all have launched as many, it may be waiting for a long kernel, and nobody is missing.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from nccl_supervisor.proto.v1.observation_pb2 import Group, Look
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot, members

# A rank that left without last words may have done its part, and nothing shows whether the others wait for it.
_UNKNOWN_PART_S = 30.0


class Replay(NamedTuple):
    """The members of one group that are ahead and stand still, and those that are furthest behind."""

    group: Group
    members: frozenset[int]
    waiters: list[int]
    awaited: frozenset[int]


def waits(snapshot: Snapshot, waiting_elsewhere: Collection[int], settled_s: float) -> list[Replay]:
    """A rank that waits here itself is not awaited, so that counts which differ by right cannot make a deadlock."""
    still = [view for view in snapshot.with_look if view.rank not in waiting_elsewhere and _stands(view, settled_s)]
    groups: dict[tuple[str, frozenset[int]], tuple[Group, list[RankView]]] = {}
    for view in still:
        for group in _in_graphs(view):
            groups.setdefault((group.name, members(group.members, len(snapshot.ranks))), (group, []))[1].append(view)
    found = [_replay(snapshot, group, among, views) for (_, among), (group, views) in groups.items()]
    waiters = {rank for each in found for rank in each.waiters}
    ends = (each._replace(awaited=each.awaited - waiters) for each in found)
    return [each for each in ends if each.waiters and each.awaited]


def syncs_after_replay(view: RankView) -> bool:
    return view.look is not None and view.look.doing == Look.GPU_SYNC and any(_in_graphs(view))


def _in_graphs(view: RankView) -> Iterator[Group]:
    return (group for group in view.groups.values() if group.HasField("launched") and not group.destroyed)


def _stands(view: RankView, settled_s: float) -> bool:
    """Any line may sync with the GPU. But a rank that does spins a core."""
    look = view.look
    if look is None or look.parked_s < settled_s or view.exited or view.error or view.script_ended:
        return False
    return look.blocked == Look.YES or (look.blocked == Look.MAYBE and view.seen.activity.cpu)


def _replay(snapshot: Snapshot, group: Group, among: frozenset[int], still: list[RankView]) -> Replay:
    views, key = [snapshot.ranks[rank] for rank in among], (group.backend, group.name)
    owns = ((view.rank, view.groups.get(key)) for view in views)
    counts = {rank: own.launched if own.HasField("launched") else own.issued for rank, own in owns if own}
    least, parked_s = min(counts.values()), max(view.look.parked_s for view in still if view.look)
    unheard = (view for view in views if view.rank not in counts)
    mute = {v.rank for v in unheard if (parked_s >= _UNKNOWN_PART_S if v.exited else v.seen.silent or v.lost)}
    if mute:
        return Replay(group, among, [view.rank for view in still], frozenset(mute))
    ahead = [view.rank for view in still if counts[view.rank] > least]
    return Replay(group, among, ahead, frozenset(rank for rank, count in counts.items() if count == least))
