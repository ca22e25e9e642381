"""The error counters of this node's InfiniBand and RoCE ports, from sysfs."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path

from nccl_supervisor.agent.system import background
from nccl_supervisor.proto.timeouts import INFINIBAND_READ_S
from nccl_supervisor.proto.v1.pair_check_pb2 import InfinibandPort

SYSFS = Path("/sys/class/infiniband")

_MAX_PORTS = 32
# The other files count traffic or congestion, which a healthy port has too.
_ERROR_COUNTERS = {
    "counters": (
        "symbol_error",
        "link_downed",
        "link_error_recovery",
        "local_link_integrity_errors",
        "excessive_buffer_overrun_errors",
        "port_rcv_errors",
        "port_rcv_remote_physical_errors",
        "port_rcv_switch_relay_errors",
        "port_rcv_constraint_errors",
        "port_xmit_constraint_errors",
        "port_xmit_discards",
    ),
    # Each driver has its own. These are those of NVIDIA's adapters.
    "hw_counters": (
        "local_ack_timeout_err",
        "packet_seq_err",
        "out_of_sequence",
        "out_of_buffer",
        "implied_nak_seq_err",
        "rnr_nak_retry_err",
        "req_cqe_error",
        "resp_cqe_error",
        "req_transport_retries_exceeded",
    ),
}


async def read_ports(folder: Path, earlier: Sequence[InfinibandPort] = ()) -> list[InfinibandPort]:
    """With each counter's rise since `earlier`. Empty if the adapters do not answer in time."""
    # Each read is a command to the adapter's firmware. One that hangs must hold up neither the agent nor its exit.
    with contextlib.suppress(asyncio.TimeoutError):
        return await asyncio.wait_for(background.in_thread(lambda: _ports(folder, earlier)), INFINIBAND_READ_S)
    return []


def _ports(folder: Path, earlier: Sequence[InfinibandPort]) -> list[InfinibandPort]:
    before = {port.name: {each.name: each.count for each in port.errors} for port in earlier}
    ports = [_port(path) for path in sorted(folder.glob("*/ports/*"))[:_MAX_PORTS]]
    for port in ports:
        for counter in port.errors if port.name in before else ():
            counter.rise = max(counter.count - before[port.name].get(counter.name, 0), 0)
    return ports


def _port(path: Path) -> InfinibandPort:
    state = _text(path / "state").rpartition(" ")[2]  # Such as "4: ACTIVE".
    port = InfinibandPort(name=f"{path.parents[1].name}:{path.name}", state=state, rate=_text(path / "rate"))
    for group, names in _ERROR_COUNTERS.items():
        for name in names:
            with contextlib.suppress(ValueError):  # It is missing, or reads "N/A (no PMA)".
                if count := int(_text(path / group / name)):
                    port.errors.add(name=name, count=count)
    return port


def _text(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").strip()
    return ""
