"""Who hosts a job's supervisor, and by which address the other nodes reach this one."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import socket
from dataclasses import dataclass

_claims: list[socket.socket] = []  # Held until we exit.


@dataclass(frozen=True)
class HostPort:
    """An address as a flag gives it. An IPv6 host has no brackets here."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def is_loopback(host: str) -> bool:
    """By its spelling. A machine's own name may resolve to loopback here, and to something else for its peers."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"


def listen_address(wanted: HostPort) -> HostPort | None:
    """Where to listen in order to be reached at `wanted`. None unless that is this machine's, and free."""
    found = _resolve(wanted)
    errors = [_bind_error(family, address) for family, address in found]
    own_name = wanted.host.partition(".")[0] == socket.gethostname().partition(".")[0]
    if errno.EADDRINUSE in errors or not (0 in errors or (own_name and not found)):
        return None
    if is_loopback(wanted.host) or any(address[0] == wanted.host for _, address in found):
        return HostPort(found[errors.index(0)][1][0], wanted.port)
    return None if _bind_error(socket.AF_INET, ("", wanted.port)) else HostPort("::", wanted.port)


def claim(listen: HostPort) -> bool:
    """Of two launchers that find an address free at the same moment, only one may take it."""
    with contextlib.suppress(OSError):
        _claims.append(socket.socket(socket.AF_UNIX))
        # An abstract name belongs to the network namespace, as the port does, and goes with its process.
        _claims[-1].bind(f"\0nccl-supervisor {listen}")
        return True
    return False


def own_address(supervisor: HostPort) -> str:
    """The address of the interface that leads to the supervisor. Unlike a host name, it needs no DNS."""
    for family, address in _resolve(supervisor):
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(address)  # Picks a route, and sends nothing.
            own: str = probe.getsockname()[0]
            return supervisor.host if is_loopback(own) else own
    return socket.getfqdn()


def _resolve(wanted: HostPort) -> list[tuple[socket.AddressFamily, tuple[str, int]]]:
    try:
        found = socket.getaddrinfo(wanted.host, wanted.port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [(family, (str(address[0]), wanted.port)) for family, _, _, _, address in found]


def _bind_error(family: socket.AddressFamily, address: tuple[str, int]) -> int:
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind(address)
    except OSError as error:
        return error.errno or -1
    return 0
