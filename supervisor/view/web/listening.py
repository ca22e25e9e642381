"""Puts the routes on their port."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import socket
import ssl
from collections.abc import AsyncIterator

from aiohttp import web

from nccl_supervisor.supervisor.server.serving import ListenError

# This process may also start the workers, and must not run out of descriptors.
MAX_CONNECTIONS = 128
_HANDSHAKE_S = 5.0
_SHUTDOWN_S = 0.5


@contextlib.asynccontextmanager
async def listening(app: web.Application, host: str, port: int, tls: ssl.SSLContext | None) -> AsyncIterator[int]:
    """Yields the port's number."""
    listener = _bind(host, port)
    # aiohttp would quote a malformed request, token and all, and write it to a stderr that may block.
    silent = logging.Logger("http", logging.CRITICAL + 1)
    runner = web.AppRunner(app, access_log=None, logger=silent, shutdown_timeout=_SHUTDOWN_S)
    await runner.setup()

    def accept() -> asyncio.Protocol:
        assert runner.server is not None
        for oldest in runner.server.connections[:-MAX_CONNECTIONS]:
            oldest.force_close()
        return runner.server()

    server = await asyncio.get_running_loop().create_server(
        accept, sock=listener, ssl=tls, ssl_handshake_timeout=_HANDSHAKE_S if tls else None
    )
    try:
        yield listener.getsockname()[1]
    finally:
        server.close()
        await runner.cleanup()


def _bind(host: str, port: int) -> socket.socket:
    try:
        if host == "::":
            if socket.has_dualstack_ipv6():
                return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
            return socket.create_server(("", port))
        # A name may have an IPv6 address on a machine that has no IPv6.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, _, _, _, address = min(found, key=lambda each: each[0] != socket.AF_INET)
        return socket.create_server(address, family=family)
    except (socket.gaierror, UnicodeError):
        reason = "no such host"
    except OSError as error:
        reason = os.strerror(error.errno or 0).lower()
    raise ListenError(
        f"--http: cannot listen on port {port} of {host}: {reason}. Choose a free port on an address of this machine."
    )
