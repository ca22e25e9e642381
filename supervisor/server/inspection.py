"""Which ranks an Inspect answers with. A large job's do not fit in a message, and the suspects must."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from nccl_supervisor.proto.transport import MAX_MESSAGE_BYTES
from nccl_supervisor.proto.v1.observation_pb2 import RankObservation
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.diagnosis.waits import Waits
from nccl_supervisor.supervisor.core.job import reporting

MAX_RANKS = 256
_MAX_BYTES = MAX_MESSAGE_BYTES // 2


def chosen(snapshot: Snapshot) -> list[RankObservation]:
    ranks, room = [], _MAX_BYTES
    for view in itertools.islice(_by_interest(snapshot), MAX_RANKS):
        seen = reporting.observation(view)
        if (room := room - seen.ByteSize()) < 0:
            break
        ranks.append(seen)
    return sorted(ranks, key=lambda seen: seen.rank)


def _by_interest(snapshot: Snapshot) -> Iterator[RankView]:
    """One rank of each kind, the suspects and the rare kinds first. Then the other suspects, then the rest in turns."""
    waits = Waits(snapshot)
    awaited = set().union(*(wait.awaited for wait in waits.all)) - waits.of.keys()
    # In a small job every rank was asked, so it is worth knowing that one gave no answer.
    keep_all = len(snapshot.ranks) <= MAX_RANKS
    kinds: dict[tuple[bool, object], list[RankView]] = defaultdict(list)
    for view in snapshot.ranks.values():
        seen = view.seen
        signs = (view.rank in awaited, view.lost, seen.silent, seen.stopped, bool(view.status or view.error))
        if keep_all or view.look or any(signs):
            site = view.site
            kinds[not any(signs), (signs, site and (site.file, site.line))].append(view)
    ordered = sorted(kinds.items(), key=lambda kind: (kind[0][0], len(kind[1])))
    suspects = [views for (usual, _), views in ordered if not usual]
    others = [views for (usual, _), views in ordered if usual]
    yield from (views[0] for views in suspects)
    yield from (views[0] for views in others[-1:])  # The commonest, to compare them with.
    yield from _in_turns([views[1:] for views in suspects])
    yield from _in_turns([*others[:-1], *(views[1:] for views in others[-1:])])


def _in_turns(kinds: list[list[RankView]]) -> Iterator[RankView]:
    return (view for turn in itertools.zip_longest(*kinds) for view in turn if view)
