"""Puts the service on its sockets."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import resource
import urllib.parse
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path

import grpc

from nccl_supervisor.proto.timeouts import MEND_FOLDER_EVERY_S
from nccl_supervisor.proto.transport import SERVER_OPTIONS
from nccl_supervisor.proto.v1.supervisor_pb2_grpc import add_SupervisorServicer_to_server
from nccl_supervisor.supervisor.server.jobs import Jobs
from nccl_supervisor.supervisor.server.service import Service

SERVICE_NAME = "nccl_supervisor.v1.Supervisor"
_OPEN_FILES = 65_536
_LAST_CALLS_S = 1.0


class ListenError(Exception):
    """Why the supervisor cannot listen on an address, in a sentence for the user."""


@dataclass(frozen=True)
class Port:
    """A TCP port, for other machines."""

    address: str
    token: str = field(repr=False)
    tls_key_and_chain: tuple[bytes, bytes] | None = field(default=None, repr=False)


@contextlib.asynccontextmanager
async def serving(jobs: Jobs, local_address: str, port: Port | None, *, grace_s: float) -> AsyncIterator[int]:
    """Yields the port's number. Streams get `grace_s` to take their last messages."""
    server, number = grpc.aio.server(options=SERVER_OPTIONS), 0
    add_SupervisorServicer_to_server(service := Service(jobs, port.token if port else ""), server)
    server.add_insecure_port(local_address)
    if port:
        await _add_health(server)
        _allow_a_socket_for_every_node()
        try:
            if port.tls_key_and_chain:
                number = server.add_secure_port(port.address, grpc.ssl_server_credentials([port.tls_key_and_chain]))
            else:
                number = server.add_insecure_port(port.address)
        except RuntimeError:
            raise ListenError(
                f"cannot listen on {port.address}. Choose a free port on an address of this machine."
            ) from None
    await server.start()
    # A large job keeps a million objects alive, and at the default threshold the collector walks them for ever.
    gc.freeze()
    gc.set_threshold(50_000, 20, 20)
    mending = asyncio.create_task(_keep_socket(service, local_address))
    try:
        yield number
    finally:
        mending.cancel()
        await server.stop(grace_s)
        jobs.close()


async def _keep_socket(service: Service, address: str) -> None:
    """A server that has started takes no new socket, so another one listens in place of a socket that was removed."""
    path, stand_in = Path(urllib.parse.unquote(address.removeprefix("unix:"))), None
    try:
        while True:
            await asyncio.sleep(MEND_FOLDER_EVERY_S)
            with contextlib.suppress(OSError, RuntimeError):
                # Only in a folder of ours, since whoever reaches the socket needs no token.
                if not path.exists() and _is_private(path.parent):
                    if stand_in:
                        await stand_in.stop(None)
                    stand_in = grpc.aio.server(options=SERVER_OPTIONS)
                    add_SupervisorServicer_to_server(service, stand_in)
                    stand_in.add_insecure_port(address)
                    await stand_in.start()
    finally:
        if stand_in:
            await stand_in.stop(_LAST_CALLS_S)


def _is_private(folder: Path) -> bool:
    found = folder.lstat()
    return found.st_uid == os.getuid() and not found.st_mode & 0o077


def _allow_a_socket_for_every_node() -> None:
    """Many shells allow 1,024 open files. Workers inherit the higher limit, which NCCL would have raised anyway."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))


async def _add_health(server: grpc.aio.Server) -> None:
    from grpc_health.v1 import health, health_pb2, health_pb2_grpc

    servicer = health.aio.HealthServicer()
    await servicer.set(SERVICE_NAME, health_pb2.HealthCheckResponse.SERVING)
    health_pb2_grpc.add_HealthServicer_to_server(servicer, server)
