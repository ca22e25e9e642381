"""The port at which agents give each other kept state, on loopback."""

import asyncio
import contextlib
import os

import pytest

from nccl_supervisor.agent.keeping import certificate
from nccl_supervisor.agent.keeping.files import PIECE_BYTES, Extent
from nccl_supervisor.agent.keeping.memory import KeptMemory
from nccl_supervisor.agent.keeping.peers import PeerClient, PeerServer, PeerSettings
from nccl_supervisor.agent.system.background import Progress
from nccl_supervisor.proto.transport import MAX_PRIVATE_BYTES
from nccl_supervisor.proto.v1.keeping_pb2 import Holding, Part, Peer, Snapshot

DATA = os.urandom(3 * PIECE_BYTES + 7)


def settings(token="secret", *, tls=False):
    return PeerSettings(lambda: "127.0.0.1", is_public=False, token=token, uses_tls=tls)


def with_server(use, *, tls=False):
    async def run():
        server = PeerServer(settings(tls=tls), Peer(agent="a"), settings().credential("job"), KeptMemory(None))
        serving = asyncio.create_task(server.run())
        try:
            return await asyncio.to_thread(use, server.address)
        finally:
            serving.cancel()

    return asyncio.run(run())


def connect(peer, token="secret", job="job", *, tls=False):
    return contextlib.closing(PeerClient(peer, settings(token).credential(job), uses_tls=tls))


def holding(size):
    return Holding(snapshot=Snapshot(id=1, parts=[Part(kind=Part.PRIVATE, size=size, digest="own")]))


@pytest.mark.parametrize("tls", [False, True])
def test_a_part_that_was_left_there_comes_back(tls):
    def use(peer):
        given, taken = Extent.alone(len(DATA)), Extent.alone(len(DATA))
        given.fill([memoryview(DATA)])
        with connect(peer, tls=tls) as client:
            client.put(holding(len(DATA)), given)
            client.get("own", taken, Progress())
            with pytest.raises(OSError, match="no longer holds that part"):
                client.get("another", taken, Progress())
        return b"".join(map(bytes, taken.pieces()))

    assert with_server(use, tls=tls) == DATA


@pytest.mark.parametrize(
    ("stranger", "complaint"),
    [({"token": "wrong"}, "refused this job's token"), ({"job": "other"}, "refused"), ({"tls": True}, "uses TLS")],
)
def test_another_token_or_job_is_refused(stranger, complaint):
    with pytest.raises(OSError, match=complaint):
        with_server(lambda peer: connect(peer, **stranger))


def test_only_the_certificate_that_the_supervisor_has_passed_on_is_trusted():
    def use(peer):
        peer.certificate = certificate.make("a")[1]
        connect(peer, tls=True)

    with pytest.raises(OSError, match="CERTIFICATE_VERIFY_FAILED"):
        with_server(use, tls=True)


def test_a_private_part_past_its_limit_is_refused():
    def use(peer):
        with connect(peer) as client:
            client.put(holding(MAX_PRIVATE_BYTES + 1), Extent.alone(1))

    with pytest.raises(OSError, match=r"closed the connection|reset|pipe"):
        with_server(use)
