"""Bytes moved by each TCP socket of this network namespace, from the kernel's sock_diag interface.

A process's I/O counters miss sockets, so a slow upload would look like an idle rank.
"""

from __future__ import annotations

import contextlib
import socket
import struct
from collections.abc import Iterator
from typing import NamedTuple

_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_DUMP_REQUEST = 0x301  # NLM_F_REQUEST | NLM_F_DUMP
_INET_DIAG_INFO = 2
_CONNECTED_STATES = 0xFFF & ~(1 << 6 | 1 << 7 | 1 << 10)  # All but TIME_WAIT, CLOSE and LISTEN.

_HEADER = struct.Struct("=IHHII")  # nlmsghdr: length, type, flags, sequence, port
_REQUEST = struct.Struct("=BBBxI48x")  # inet_diag_req_v2: family, protocol, extensions, states
_PEER_PORT = struct.Struct("!6xH")  # inet_diag_msg
_INODE = struct.Struct("=68xI")  # inet_diag_msg, to its end
_ATTRIBUTE = struct.Struct("=HH")  # rtattr: length, type
_BYTES = struct.Struct("=120xQQ")  # tcp_info: bytes_acked, bytes_received


class Connection(NamedTuple):
    """The port of one TCP socket's peer, and the bytes that it has sent and received."""

    peer_port: int
    bytes_moved: int


def connections() -> dict[int, Connection]:
    """By the socket's inode. Empty where the kernel will not say."""
    found: dict[int, Connection] = {}
    for family in (socket.AF_INET, socket.AF_INET6):
        with contextlib.suppress(OSError, struct.error):
            for body in _dump(family):
                found[_INODE.unpack_from(body)[0]] = Connection(_PEER_PORT.unpack_from(body)[0], _bytes_moved(body))
    return found


def _dump(family: int) -> Iterator[bytes]:
    request = _REQUEST.pack(family, socket.IPPROTO_TCP, 1 << (_INET_DIAG_INFO - 1), _CONNECTED_STATES)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as kernel:
        kernel.settimeout(1)
        kernel.send(_HEADER.pack(_HEADER.size + len(request), _SOCK_DIAG_BY_FAMILY, _DUMP_REQUEST, 1, 0) + request)
        while data := kernel.recv(1 << 16):
            offset = 0
            while offset < len(data):
                length, kind, *_ = _HEADER.unpack_from(data, offset)
                if kind != _SOCK_DIAG_BY_FAMILY:  # The end, or an error.
                    return
                yield data[offset + _HEADER.size : offset + length]
                offset += _aligned(length)


def _bytes_moved(body: bytes) -> int:
    offset = _INODE.size
    while offset < len(body):
        length, kind = _ATTRIBUTE.unpack_from(body, offset)
        if kind == _INET_DIAG_INFO:
            return sum(_BYTES.unpack_from(body, offset + _ATTRIBUTE.size))
        offset += _aligned(max(length, _ATTRIBUTE.size))
    return 0


def _aligned(length: int) -> int:
    return (length + 3) & ~3
