"""How agents pass parts to each other. Plain sockets, since gRPC would copy each byte several times under the GIL.

A connection opens with a credential, which the server answers with one byte. Each request is then a length and a
`PeerRequest`. A `get` is answered by the part's size, or 0, and its bytes. A `put` is followed by its bytes, and is
answered by one byte.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import socket
import ssl
import struct
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TypeVar

from google.protobuf.message import DecodeError

from nccl_supervisor.agent.keeping.files import PIECE_BYTES, Extent
from nccl_supervisor.agent.keeping.memory import KeptMemory
from nccl_supervisor.agent.system import listening
from nccl_supervisor.agent.system.background import Progress
from nccl_supervisor.proto.timeouts import PEER_CONNECT_S, PEER_SILENT_S
from nccl_supervisor.proto.transport import MAX_PRIVATE_BYTES
from nccl_supervisor.proto.v1.keeping_pb2 import Holding, Peer, PeerRequest

_SIZE = struct.Struct("!Q")
_YES = b"\1"
_MAX_REQUEST_BYTES = 1 << 16
_MAX_CONNECTIONS = 256
_RETRY_S = 0.1

_T = TypeVar("_T")


@dataclass(frozen=True)
class PeerSettings:
    """How this node is reached, and what the job's nodes trust each other by."""

    find_host: Callable[[], str]  # It may ask the DNS.
    is_public: bool  # Otherwise every node is on this machine.
    token: str = field(repr=False)
    uses_tls: bool

    def credential(self, job_id: str) -> bytes:
        """It opens only this job's state, and tells a wrong listener nothing of the token."""
        return hmac.digest(self.token.encode(), f"kept state of {job_id}".encode(), "sha256")


class PeerServer:
    """The port at which other agents get this node's parts, and leave copies of their private ones."""

    def __init__(self, settings: PeerSettings, me: Peer, credential: bytes, memory: KeptMemory) -> None:
        """It may block, so make it in a thread."""
        self.address = Peer(agent=me.agent, node=me.node, host=settings.find_host())
        self._credential = credential
        self._memory = memory
        self._tls: ssl.SSLContext | None = None
        if settings.uses_tls:
            from nccl_supervisor.agent.keeping import certificate  # Its library is large.

            self._tls, self.address.certificate = certificate.make(me.agent)
        self._listener = listening.on_free_port(self.address.host, is_public=settings.is_public)
        self.address.port = self._listener.getsockname()[1]
        self._vacancies = threading.Semaphore(_MAX_CONNECTIONS)

    async def run(self) -> None:
        loop = asyncio.get_running_loop()
        with self._listener:
            self._listener.setblocking(False)
            while True:
                try:
                    connected, _ = await loop.sock_accept(self._listener)
                except OSError:  # Out of descriptors, for now.
                    await asyncio.sleep(_RETRY_S)
                    continue
                if self._vacancies.acquire(blocking=False):
                    threading.Thread(target=self._serve, args=(connected, loop), name="peer", daemon=True).start()
                else:
                    connected.close()

    def _serve(self, connected: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        with contextlib.suppress(OSError, DecodeError, RuntimeError), contextlib.ExitStack() as stack:
            stack.callback(self._vacancies.release)
            _prepare(stack.enter_context(connected), PEER_CONNECT_S)
            if self._tls:
                connected = stack.enter_context(self._tls.wrap_socket(connected, server_side=True))
            if hmac.compare_digest(_read(connected, len(self._credential)), self._credential):
                connected.settimeout(PEER_SILENT_S)
                connected.sendall(_YES)
                while True:
                    self._answer(connected, loop)

    def _answer(self, connected: socket.socket, loop: asyncio.AbstractEventLoop) -> None:
        if (size := _read_size(connected)) > _MAX_REQUEST_BYTES:
            raise OSError("the request is too long")
        request = PeerRequest.FromString(_read(connected, size))
        if request.HasField("put"):
            parts = request.put.snapshot.parts
            if not parts or parts[-1].size > MAX_PRIVATE_BYTES:
                raise OSError("the private part is too large")
            copy = Extent.alone(parts[-1].size)
            copy.fill(_pieces(connected, copy.size))
            _on_loop(loop, lambda: self._memory.hold_copy(request.put, copy))
            connected.sendall(_YES)
            return
        found = _on_loop(loop, lambda: self._memory.find(request.get))
        connected.sendall(_SIZE.pack(found.size if found else 0))
        for piece in found.pieces() if found else ():
            connected.sendall(piece)


class PeerClient:
    """One connection to another agent. It blocks, and raises OSError."""

    def __init__(self, peer: Peer, credential: bytes, *, uses_tls: bool) -> None:
        if uses_tls != bool(peer.certificate):
            raise OSError("one of the two nodes uses TLS, and the other does not")
        with contextlib.ExitStack() as stack:
            self._socket = stack.enter_context(socket.create_connection((peer.host, peer.port), PEER_CONNECT_S))
            _prepare(self._socket, PEER_CONNECT_S)
            if uses_tls:
                context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
                context.check_hostname = False  # We trust one certificate, and only that agent has its key.
                context.load_verify_locations(cadata=peer.certificate.decode("ascii", errors="replace"))
                self._socket = stack.enter_context(context.wrap_socket(self._socket))
            self._socket.sendall(credential)
            if self._socket.recv(1) != _YES:
                raise OSError("it has refused this job's token")
            self._socket.settimeout(PEER_SILENT_S)
            stack.pop_all()

    def get(self, digest: str, target: Extent, progress: Progress) -> None:
        self._ask(PeerRequest(get=digest))
        if _read_size(self._socket) != target.size:
            raise OSError("it no longer holds that part")
        target.fill(progress.watching(_pieces(self._socket, target.size)))

    def put(self, holding: Holding, private: Extent) -> None:
        self._socket.settimeout(PEER_CONNECT_S)  # The next snapshot waits for this.
        self._ask(PeerRequest(put=holding))
        for piece in private.pieces():
            self._socket.sendall(piece)
        _read(self._socket, 1)

    def close(self) -> None:
        self._socket.close()

    def _ask(self, request: PeerRequest) -> None:
        self._socket.sendall(_SIZE.pack(request.ByteSize()) + request.SerializeToString())


def _prepare(connected: socket.socket, timeout_s: float) -> None:
    connected.settimeout(timeout_s)
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


def _pieces(connected: socket.socket, size: int) -> Iterator[memoryview]:
    piece = memoryview(bytearray(min(size, PIECE_BYTES)))
    while size:
        if not (count := connected.recv_into(piece[:size])):
            raise OSError("it has closed the connection")
        size -= count
        yield piece[:count]


def _read(connected: socket.socket, size: int) -> bytes:
    return b"".join(map(bytes, _pieces(connected, size)))


def _read_size(connected: socket.socket) -> int:
    size: int = _SIZE.unpack(_read(connected, _SIZE.size))[0]
    return size


def _on_loop(loop: asyncio.AbstractEventLoop, call: Callable[[], _T]) -> _T:
    """Only the loop's thread touches what the node holds."""

    async def there() -> _T:
        return call()

    return asyncio.run_coroutine_threadsafe(there(), loop).result()
