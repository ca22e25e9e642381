"""The limits and gRPC settings that clients and servers agree on. Each setting avoids a trap in the defaults."""

from __future__ import annotations

import uuid
from dataclasses import dataclass, field
from typing import Any

from nccl_supervisor.proto import timeouts

MAX_MESSAGE_BYTES = 16 << 20
MAX_RESTARTS = 10**9
MAX_NODES = 4096  # In one job, spares included.
MAX_WORKERS = 256  # On one node.
MAX_NAME = 128
MAX_UNSENT_READS = 8  # Of one rank's digests, while no supervisor answers.
MAX_PRIVATE_BYTES = 16 << 20  # Of one rank's kept state, for it to be copied to a neighbour.

_COMMON = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Notice a frozen peer in seconds. Without the ping timeout it takes a minute, whatever the other two say.
    ("grpc.keepalive_time_ms", int(timeouts.PING_EVERY_S * 1000)),
    ("grpc.keepalive_timeout_ms", int(timeouts.PING_TIMEOUT_S * 1000)),
    ("grpc.http2.ping_timeout_ms", int(timeouts.PING_TIMEOUT_S * 1000)),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]

CLIENT_OPTIONS = [
    *_COMMON,
    ("grpc.enable_http_proxy", 0),  # http_proxy would be used even for loopback.
    ("grpc.dns_min_time_between_resolutions_ms", 1000),  # A pod's name may appear late, or move.
    ("grpc.max_reconnect_backoff_ms", int(timeouts.RECONNECT_EVERY_S * 1000)),  # The default grows to two minutes.
]

SERVER_OPTIONS = [
    *_COMMON,
    ("grpc.so_reuseport", 0),  # Two servers could bind one port without an error.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # Our own keepalives would count as abuse.
    # When thousands of nodes connect at once, the default cancels some of their calls.
    ("grpc.server.max_pending_requests", 10_000),
    ("grpc.server.max_pending_requests_hard_limit", 20_000),
]


def new_id() -> str:
    """For a job or an agent."""
    return uuid.uuid4().hex[:12]


@dataclass(frozen=True)
class Endpoint:
    """How to reach a supervisor."""

    target: str  # HOST:PORT, or unix:PATH.
    token: str = field(default="", repr=False)
    tls_ca: bytes | None = field(default=None, repr=False)  # None: no TLS.

    @property
    def metadata(self) -> tuple[tuple[str, str], ...]:
        return (("authorization", f"Bearer {self.token}"),) if self.token else ()

    def channel(self, flavour: Any) -> Any:
        """`flavour` is the module `grpc` or `grpc.aio`."""
        if self.tls_ca is None:
            return flavour.insecure_channel(self.target, options=CLIENT_OPTIONS)
        import grpc

        return flavour.secure_channel(self.target, grpc.ssl_channel_credentials(self.tls_ca), options=CLIENT_OPTIONS)
