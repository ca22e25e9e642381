"""Compares the splits of all-to-alls that have returned. Gloo lets a short message through, and fills in nothing."""

from __future__ import annotations

from collections.abc import Hashable

from nccl_supervisor.proto.v1.checks_pb2 import Digest
from nccl_supervisor.proto.v1.observation_pb2 import Collective, Group
from nccl_supervisor.supervisor.core.diagnosis.reasons import UnequalSplits
from nccl_supervisor.supervisor.core.diagnosis.snapshot import members
from nccl_supervisor.supervisor.core.rules import splits

_MOST_OPEN = 1 << 12


class ExchangeComparison:
    """The calls that some members have yet to tell of, and the first on which two of them disagree."""

    def __init__(self, world_size: int) -> None:
        self.found: UnequalSplits | None = None
        self._world_size = world_size
        self._open: dict[Hashable, dict[int, Collective]] = {}

    def add(self, rank: int, digest: Digest) -> None:
        group = digest.group
        among = members(group.members, self._world_size) if digest.exchanges else frozenset()
        for told in digest.exchanges if rank in among else ():
            if self.found:
                return
            key = group.backend, group.name, group.creation, digest.numbering, among, told.seq
            # Copies, since a part would keep the node's whole message.
            entry = Collective(op="all_to_all", seq=told.seq, sends=told.sends, expects=told.expects)
            entries = self._open.setdefault(key, {})
            entries[rank] = entry
            if len(entries) == len(among) and (wrong := splits.between_ranks(among, self._open.pop(key))):
                own = Group.FromString(group.SerializeToString())
                self.found = UnequalSplits(own, among, entry, wrong, sender_known=True, returned=True)
            elif len(self._open) > _MOST_OPEN:  # Ranks read at slightly different moments, so some stay open.
                del self._open[next(iter(self._open))]
