"""Which node has which ranks in one attempt. Nodes are known by their place, which is their node rank."""

from __future__ import annotations

import itertools

from nccl_supervisor.proto.v1.supervisor_pb2 import Start

MAX_RANKS = 65_536


class Layout:
    """The ranks of each place, and the place of each rank."""

    def __init__(self, start: Start) -> None:
        sizes = start.node_sizes or [start.world_size // start.nodes] * start.nodes
        self._ranks = [range(*bounds) for bounds in itertools.pairwise(itertools.accumulate(sizes, initial=0))]
        self.places = [place for place, ranks in enumerate(self._ranks) for _ in ranks]  # By rank.
        self.nodes = len(sizes)

    def ranks_of(self, place: int) -> range:
        return self._ranks[place]


def is_sound(start: Start) -> bool:
    """Whether a layout can be made of a Start that comes from outside."""
    sizes = start.node_sizes
    if not start.node_rank < start.nodes <= start.world_size <= MAX_RANKS:
        return False
    if sizes:
        return len(sizes) == start.nodes and sum(sizes) == start.world_size and all(sizes)
    return start.world_size % start.nodes == 0
