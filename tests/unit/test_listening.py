"""The one way in which an agent listens for other nodes."""

import socket

import pytest

from nccl_supervisor.agent.system import listening


@pytest.mark.parametrize(
    ("host", "is_public", "dual_stack", "bound"),
    [
        ("127.0.0.1", False, True, "127.0.0.1"),
        ("10.0.0.1", True, True, "::"),
        ("10.0.0.1", True, False, "0.0.0.0"),
        ("fd00::1", True, False, "::"),
    ],
)
def test_the_address_fits_the_host(monkeypatch, host, is_public, dual_stack, bound):
    if ":" in bound and not socket.has_dualstack_ipv6():
        pytest.skip("needs IPv6")
    monkeypatch.setattr(socket, "has_dualstack_ipv6", lambda: dual_stack)

    with listening.on_free_port(host, is_public=is_public) as listener:
        assert listener.getsockname()[0] == bound
