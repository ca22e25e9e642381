"""Ports that a test can name before anything listens on them, or between two servers."""

import contextlib
import socket
from pathlib import Path

_claims = []


def reserved_port():
    """Ours until this process ends.

    A port that `bind(0)` found free would not do: the kernel may give it to another test's Gloo a moment later. So
    this one lies below the kernel's range, and an abstract socket of its name keeps the other test processes off it.
    """
    lowest_automatic = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    for port in range(lowest_automatic - 1, 1023, -1):
        with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as claim:
            claim.bind(f"\0nccl-supervisor test port {port}")
            socket.create_server(("127.0.0.1", port)).close()
            _claims.append(claim.dup())
            return port
    raise OSError("no port is free below net.ipv4.ip_local_port_range")
