"""Kept state when a node's link is bad, while its agent still answers the supervisor."""

import asyncio
import json
import os
import struct
import types

import pytest

from nccl_supervisor.agent.keeping.link import KeepLink
from nccl_supervisor.agent.keeping.memory import KeptMemory
from nccl_supervisor.agent.keeping.neighbour import Neighbour
from nccl_supervisor.ncclext.shared.keep_messages import offsets
from nccl_supervisor.proto.v1.keeping_pb2 import Holding, KeepOrder, NodeKeeping, RankKeeping
from nccl_supervisor.proto.v1.supervisor_pb2 import Start
from nccl_supervisor.supervisor.core.keeping.agreement import Agreement, Sources
from nccl_supervisor.supervisor.core.layout import Layout

CLOCK = types.SimpleNamespace(now=lambda: 0.0)


@pytest.mark.parametrize(
    ("badly_linked", "own", "givers", "moved"),
    [
        ([], "common", {"bad": ["common", "common", "private1"]}, "rank 1 from bad"),
        (["bad"], "common", {"good": ["common", "common", "private1"]}, "rank 1 from replicas"),
        (["bad"], "shard", {"good": ["common", "private1"], "bad": ["shard"]}, "rank 1 from bad"),
    ],
)
def test_a_node_that_failed_the_pair_check_gives_only_what_no_other_holds(badly_linked, own, givers, moved):
    def snapshot(*digests):
        return {"id": 5, "step": 9, "world_size": 2, "parts": [{"digest": digest} for digest in digests]}

    first, second = snapshot("common", "common", "private0"), snapshot("common", own, "private1")
    held = {"good": Holding(rank=1, snapshot=second, only_private=True), "bad": Holding(rank=1, snapshot=second)}
    nodes = {name: NodeKeeping(peer={"agent": name, "node": name}, holdings=[each]) for name, each in held.items()}
    agreement = Agreement(Layout(Start(world_size=2, nodes=2)), ["good", "spare"])
    ranks = [RankKeeping(held=[first]), RankKeeping()]
    agreement.review(ranks, Sources(agents=["good", "spare"], nodes=nodes, badly_linked=badly_linked))

    assert {source.peer.node: source.digests for source in agreement.candidate.fetches[1].sources} == givers
    assert agreement.candidate.moved == moved


@pytest.mark.parametrize("is_last", [False, True])
def test_after_a_copy_has_failed_the_next_snapshot_waits_for_a_commit(is_last):
    """That snapshot would overwrite the last one whose private part the neighbour has."""

    def connect(peer):
        raise TimeoutError

    async def check():
        memory, lines, counters, copies = KeptMemory(None), asyncio.Queue(), [], []
        link, neighbour = KeepLink(0, memory, CLOCK, lambda: None), Neighbour(connect, CLOCK, print)
        link.give_copy = lambda *copy: copies.append(asyncio.create_task(neighbour.give(*copy))) or copies[-1]
        worker = types.SimpleNamespace(read_line=lines.get, send=lambda _, files: counters.extend(files))
        memory.make_room(0, 64, 1 << 20)
        link.obey(KeepOrder(id=1, kind=KeepOrder.TAKE, neighbour={"node": "b"}, is_last=is_last))
        parts = [{"kind": "PRIVATE", "name": "", "size": 64, "digest": "0" * 32}]
        sealed = {"id": 1, "step": 0, "size": offsets([64])[-1], "checksum": 0, "world_size": 2, "parts": parts}
        lines.put_nowait(json.dumps({"sealed": sealed}).encode())
        serving = asyncio.create_task(link.serve(worker))
        await asyncio.sleep(0)
        await asyncio.wait(copies)
        waits = link.observation().copying
        os.pwrite(counters[0], struct.pack("dd", 1, 0.1), 0)
        waits_on = link.observation().copying
        serving.cancel()
        memory.drop_all()
        return waits, waits_on

    assert asyncio.run(check()) == (not is_last, False)
