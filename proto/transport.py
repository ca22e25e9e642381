"""gRPC settings that clients and servers must agree on. Each one avoids a trap in gRPC's defaults."""

MAX_MESSAGE_BYTES = 16 << 20

_COMMON = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Notice a frozen peer in seconds. Without the ping timeout it takes a minute, whatever the other two say.
    ("grpc.keepalive_time_ms", 2000),
    ("grpc.keepalive_timeout_ms", 2000),
    ("grpc.http2.ping_timeout_ms", 2000),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.keepalive_permit_without_calls", 1),
]

CLIENT_OPTIONS = [
    *_COMMON,
    ("grpc.enable_http_proxy", 0),  # http_proxy would be used even for loopback.
    ("grpc.max_reconnect_backoff_ms", 250),  # The default grows to two minutes.
]

SERVER_OPTIONS = [
    *_COMMON,
    ("grpc.so_reuseport", 0),  # Two servers could bind one port without an error.
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),  # Our own keepalives would count as abuse.
]
