"""Finds a trainer that a rank has started and that ncclext did not get into, by its connection to the store."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from nccl_supervisor.agent.probes import tcp
from nccl_supervisor.ncclext.shared import procfs


def find(roots: Mapping[int, int], attached: Collection[int], store_port: int) -> list[int]:
    """The ranks below whose root such a process runs. It blocks."""
    to_store = {inode for inode, connection in tcp.connections().items() if connection.peer_port == store_port}
    children = procfs.children() if to_store else {}

    def has_one(root: int) -> bool:
        unattached = [pid for pid in procfs.tree(root, children)[1:] if pid not in attached]
        return not to_store.isdisjoint(procfs.usage(unattached, 0, 0)["sockets"])

    return [rank for rank, root in roots.items() if has_one(root)]
