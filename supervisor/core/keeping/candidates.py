"""Turns what the nodes hold into a CHECK for each of them, or says which piece is missing."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from nccl_supervisor.proto.v1.keeping_pb2 import Holding, KeepOrder, Peer, RankKeeping
from nccl_supervisor.supervisor.core.keeping.stock import Kept, held_parts
from nccl_supervisor.supervisor.core.layout import Layout
from nccl_supervisor.supervisor.core.wording import keeping as words


@dataclass
class Candidate:
    """A step that the ranks may be able to restore, and what some nodes must fetch first."""

    check: KeepOrder  # What all nodes are told.
    fetches: dict[int, KeepOrder] = field(default_factory=dict)  # By place: the fields that differ.
    moved: str = ""  # In words.


@dataclass(frozen=True)
class Places:
    """The attempt's ranks and nodes, and the agents that can give parts."""

    ranks: Sequence[RankKeeping]
    layout: Layout
    agents: Sequence[str]  # By place.
    peers: dict[str, Peer]  # By agent.


def from_memory(kept: Kept, places: Places) -> Candidate | str:
    """Or why that snapshot will not do."""
    if kept.world_size not in (0, len(places.ranks)):
        return _resized(kept, places)
    lacking = [number for number, rank in enumerate(places.ranks) if all(each.id != kept.id for each in rank.held)]
    if unknown := [rank for rank in lacking if rank not in kept.ranks]:
        return words.without_state(unknown)
    if lost := next(((rank, part) for rank in lacking if (part := kept.lost_part(rank))), None):
        return words.lost_part(*lost)
    candidate = Candidate(KeepOrder(kind=KeepOrder.CHECK, snapshot=kept.id, step=kept.step))
    for rank in lacking:
        if trouble := _want(candidate, places.layout.places[rank], _holding(kept, rank), kept, places):
            return trouble
    handed = [rank for rank in lacking if rank in kept.homes]
    givers = [places.peers.get(kept.homes[rank], Peer()).node for rank in handed]
    candidate.moved = words.moved(handed, givers, [rank for rank in lacking if rank not in kept.homes])
    return candidate


def _resized(kept: Kept, places: Places) -> Candidate | str:
    """Every rank takes one old rank's snapshot. A second one's private part shows what else they had in common."""
    if name := kept.unshared_value:
        return words.not_replicated(name, kept.world_size, len(places.ranks))
    whole = [rank for rank in sorted(kept.ranks) if kept.lost_part(rank) is None]
    if not whole or len(kept.ranks) < min(kept.world_size, 2):
        return words.without_state(set(range(kept.world_size)).difference(whole))
    others = sorted(kept.ranks.keys() - {whole[0]})
    wanted = [_holding(kept, whole[0]), *(_holding(kept, rank, only_private=True) for rank in others[-1:])]
    candidate = Candidate(KeepOrder(kind=KeepOrder.CHECK, snapshot=kept.id, step=kept.step, resized=True))
    for place in range(places.layout.nodes):
        for holding in wanted:
            if trouble := _want(candidate, place, holding, kept, places):
                return trouble
    return candidate


def _holding(kept: Kept, rank: int, *, only_private: bool = False) -> Holding:
    return Holding(rank=rank, snapshot=kept.ranks[rank], only_private=only_private)


def _want(candidate: Candidate, place: int, holding: Holding, kept: Kept, places: Places) -> str:
    """Adds to that node's fetch. Returns why it cannot have a part, if so."""
    fetch = candidate.fetches.setdefault(place, KeepOrder())
    fetch.wanted.append(holding)
    for part in held_parts(holding):
        if places.agents[place] in kept.holders[part.digest]:
            continue
        old_node = None if candidate.check.resized else kept.homes.get(holding.rank)
        giver = old_node if old_node and old_node in kept.holders[part.digest] else kept.holder_of(part, place)
        if (peer := places.peers.get(giver)) is None:
            return words.out_of_reach(holding.rank, part)
        source = next((each for each in fetch.sources if each.peer == peer), None) or fetch.sources.add(peer=peer)
        source.digests.append(part.digest)
    return ""
