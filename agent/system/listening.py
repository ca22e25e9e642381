"""The sockets at which other nodes reach this one."""

from __future__ import annotations

import socket


def on_free_port(host: str, *, is_public: bool, backlog: int | None = None) -> socket.socket:
    """A public one is on every interface, as under torchrun: peers may resolve `host` to another address than we do."""
    both = is_public and socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both or ":" in host else socket.AF_INET
    return socket.create_server(("" if is_public else host, 0), family=family, backlog=backlog, dualstack_ipv6=both)
