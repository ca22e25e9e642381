"""Which parts of which snapshots are on which nodes. A part is known by its digest, so a replica is the same part."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from nccl_supervisor.proto.v1.keeping_pb2 import Holding, Part, Snapshot


@dataclass
class Kept:
    """What is left of one snapshot of the whole job. Nodes are known by their agents."""

    id: int
    step: int
    world_size: int  # 0 if its workers are of a release that does not say.
    ranks: dict[int, Snapshot] = field(default_factory=dict)  # Those of which some node has at least the private part.
    homes: dict[int, str] = field(default_factory=dict)  # The node that has all of a rank's.
    holders: defaultdict[str, dict[str, None]] = field(default_factory=lambda: defaultdict(dict))  # By digest.

    @property
    def is_whole(self) -> bool:
        everyone = range(self.world_size)
        return bool(everyone) and all(rank in self.ranks and self.lost_part(rank) is None for rank in everyone)

    @property
    def parts(self) -> list[Part]:
        """Each replica once."""
        return list({part.digest: part for own in self.ranks.values() for part in own.parts}.values())

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts)

    @property
    def unshared_value(self) -> str:
        """One whose weights are sharded, or are otherwise not the same on all ranks."""
        weights = [
            part for own in self.ranks.values() for part in own.parts if part.kind in (Part.WEIGHTS, Part.SHARDS)
        ]
        counts = Counter(part.digest for part in weights)
        odd = (part for part in weights if part.kind == Part.SHARDS or counts[part.digest] < len(self.ranks))
        return next((part.name for part in odd), "")

    def lost_part(self, rank: int) -> Part | None:
        return next((part for part in self.ranks[rank].parts if not self.holders[part.digest]), None)

    def holder_of(self, part: Part, turn: int) -> str:
        """Takers share out the replicas, each with its own `turn`."""
        holders = list(self.holders[part.digest])
        return holders[turn % len(holders)]

    def avoid(self, agents: Collection[str]) -> None:
        """Those nodes are to give only the parts that no other node holds."""
        for digest, holders in self.holders.items():
            self.holders[digest] = {agent: None for agent in holders if agent not in agents} or holders
        for rank, home in list(self.homes.items()):
            if all(home not in self.holders[part.digest] for part in self.ranks[rank].parts):
                del self.homes[rank]

    def share_out(self) -> dict[str, list[Part]]:
        """For a write: each part goes to one node that holds it, the one with the least to do."""
        shares: dict[str, list[Part]] = {}
        load: Counter[str] = Counter()
        for part in sorted(self.parts, key=lambda each: len(self.holders[each.digest])):
            agent = min(self.holders[part.digest], key=load.__getitem__)
            shares.setdefault(agent, []).append(part)
            load[agent] += part.size
        return shares


def gather(holdings: Iterable[tuple[str, Holding]]) -> list[Kept]:
    """The newest first."""
    found: dict[int, Kept] = {}
    for agent, holding in holdings:
        snapshot = holding.snapshot
        kept = found.setdefault(snapshot.id, Kept(snapshot.id, snapshot.step, snapshot.world_size))
        if snapshot.parts and (snapshot.step, snapshot.world_size) == (kept.step, kept.world_size):
            kept.ranks[holding.rank] = snapshot
            if not holding.only_private:
                kept.homes[holding.rank] = agent
            for part in held_parts(holding):
                kept.holders[part.digest][agent] = None
    return sorted(found.values(), key=lambda kept: -kept.id)


def held_parts(holding: Holding) -> Sequence[Part]:
    return holding.snapshot.parts[-1:] if holding.only_private else holding.snapshot.parts


def of_ranks(agents: Iterable[tuple[int, str, Iterable[Snapshot]]]) -> Iterator[tuple[str, Holding]]:
    """From each rank, its agent, and what that holds for it."""
    return ((agent, Holding(rank=rank, snapshot=each)) for rank, agent, held in agents for each in held)
