"""A fresh TCPStore for each attempt. With an old one, restarted ranks would read the last attempt's addresses."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import ipaddress
import os
import socket
import sys
from collections.abc import Callable
from pathlib import Path

from nccl_supervisor.agent.launched.launch import Launch, LaunchError
from nccl_supervisor.agent.system import listening
from nccl_supervisor.agent.workers.process import ProcessTree
from nccl_supervisor.ncclext.shared import memfd
from nccl_supervisor.proto.v1.supervisor_pb2 import Address

_HELPER = Path(__file__).parents[1] / "helpers" / "store.py"
_CLOSE_S = 2.0
_BACKLOG = 65535


class StoreHost:
    """The store's listening socket and its helper. We bind the port, so workers can connect while torch is loading."""

    def __init__(self, launch: Launch, on_death: Callable[[str], None]) -> None:
        self._launch = launch
        self._on_death = on_death
        self._host = launch.store_host or _loopback_name()
        self._listener = self._listen()
        self.address = Address(host=self._host, port=self._listener.getsockname()[1])
        self._helper: _Helper | None = None

    def serve(self) -> None:
        """Start the store that `address` names."""
        if self._helper is None or self._helper.tree.status is not None:
            self._helper = _Helper(self._launch, self._on_death)
        with self._listener:
            socket.send_fds(self._helper.socket, [b"."], [self._listener.fileno()])

    async def renew(self) -> None:
        """Close the store, and find the next one's address."""
        self._listener.close()
        if self._helper and not await self._helper.close_store():
            await self.close()
        self._listener = self._listen()
        self.address = Address(host=self._host, port=self._listener.getsockname()[1])

    async def close(self) -> None:
        self._listener.close()
        if helper := self._helper:
            self._helper = None
            await helper.end()

    def _listen(self) -> socket.socket:
        if not self._launch.store_is_public:
            return _listen(self._host, self._launch.store_port)
        return listening.on_free_port(self._host, is_public=True, backlog=_BACKLOG)


class _Helper:
    """The process that hosts the store, our socket to it, and its output."""

    def __init__(self, launch: Launch, on_death: Callable[[str], None]) -> None:
        self._on_death: Callable[[str], None] | None = on_death
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(False)
        # In memory, and shown only if it dies: a healthy store has nothing to say to the user.
        self._output = memfd.create()
        command = [sys.executable, str(_HELPER)]
        environment = {**launch.environment, "OMP_NUM_THREADS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
        with theirs:
            self.tree = ProcessTree(
                command, environment, self._changed, stdin=theirs.fileno(), stdout=self._output, stderr=self._output
            )

    async def close_store(self) -> bool:
        with contextlib.suppress(OSError, asyncio.TimeoutError):
            self.socket.send(b".")
            return bool(await asyncio.wait_for(asyncio.get_running_loop().sock_recv(self.socket, 1), _CLOSE_S))
        return False

    async def end(self) -> None:
        self._on_death = None
        self.tree.kill()
        await asyncio.wait([self.tree.follower], timeout=_CLOSE_S)
        self.socket.close()
        os.close(self._output)

    def _changed(self) -> None:
        if self._on_death and self.tree.status is not None:
            report, self._on_death = self._on_death, None
            size = os.fstat(self._output).st_size
            lines = os.pread(self._output, 300, max(size - 300, 0)).decode(errors="replace").splitlines()
            report(lines[-1] if lines and self.tree.status > 0 else f"status {self.tree.status}")


def _loopback_name() -> str:
    """The machine's own name, as under torchrun, provided that it keeps the store off the network."""
    with contextlib.suppress(OSError, ValueError):
        name = socket.getfqdn()
        if all(ipaddress.ip_address(found[4][0]).is_loopback for found in socket.getaddrinfo(name, None)):
            return name
    return "localhost"


def _listen(host: str, port: int) -> socket.socket:
    try:
        # IPv6 comes first, as it does for PyTorch's clients.
        found = sorted(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM), key=lambda f: f[0] != socket.AF_INET6)
    except (OSError, UnicodeError) as error:
        raise LaunchError(f"cannot resolve {host!r}: {error}. Check --master-addr and --local-addr.") from None
    for family, _, _, _, address in found:
        try:
            return socket.create_server(address, family=family, backlog=_BACKLOG)
        except OSError as error:
            failure = error.errno or 0
            if failure == errno.EADDRINUSE:
                raise LaunchError(
                    f"port {port} on {host} is in use. Choose another with --master-port, or use --standalone."
                ) from None
    raise LaunchError(
        f"cannot listen on {host}:{port}: {os.strerror(failure)}. "
        "Give --master-addr or --local-addr an address of this machine, and --master-port a free port."
    )
