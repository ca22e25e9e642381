"""What torchrun's rendezvous flags mean here: where the nodes meet, and where the store listens."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import click

from nccl_supervisor.supervisor.cli.flags import values
from nccl_supervisor.supervisor.cli.launch import addresses
from nccl_supervisor.supervisor.cli.launch.addresses import HostPort

STATIC_PORT = 29500
C10D_PORT = 29400
DAEMON_PORT = 29450

_TIMEOUTS = {"join_timeout": "join_timeout_s", "timeout": "join_timeout_s", "last_call_timeout": "last_call_s"}


@dataclass
class Meeting:
    """How many nodes meet, where, and how long they wait; the store's address; and remarks on unused flags."""

    min_nodes: int
    max_nodes: int
    supervisor: HostPort | None = None  # None: a private socket.
    node_rank: int | None = None
    store_host: str | None = None  # None: choose a name for loopback.
    store_port: int = 0
    store_is_public: bool = False  # Other machines must reach it.
    keeps_run_id: bool = True
    join_timeout_s: float = 600.0
    last_call_s: float = 30.0
    remarks: list[str] = field(default_factory=list)


def plan(flags: Mapping[str, Any]) -> Meeting:
    meeting = Meeting(*values.node_range(flags["nnodes"]))
    if flags["standalone"] and meeting.min_nodes > 1:
        raise click.UsageError(f"--standalone is for one node, and --nnodes is {flags['nnodes']}. Drop one of them.")
    if flags["standalone"]:
        meeting.max_nodes = 1
    if not 0 <= (flags["node_rank"] or 0) < meeting.max_nodes and _is_static(flags, meeting):
        places = "0" if meeting.max_nodes == 1 else f"0 to {meeting.max_nodes - 1}"
        raise click.UsageError(
            f"--node-rank={flags['node_rank']} does not fit --nnodes={flags['nnodes']}. Use --node-rank={places}."
        )
    if flags["supervisor"]:
        meeting.supervisor = values.host_port("--supervisor", flags["supervisor"], DAEMON_PORT)
    (_plan_one_node if meeting.max_nodes == 1 else _plan_several_nodes)(flags, meeting)
    _read_timeouts(flags["rdzv_conf"], meeting)
    if flags["rdzv_backend"] not in ("static", "c10d") and not flags["standalone"]:
        meeting.remarks.append(f"--rdzv-backend={flags['rdzv_backend']} is not used: nodes meet at the supervisor")
    if not _is_static(flags, meeting) or flags["rdzv_endpoint"]:
        given = {
            "--master-port": flags["master_port"] is not None,
            "--master-addr": flags["master_addr"] != "127.0.0.1",
        }
        reason = "it is for the static rendezvous with a port, and without --rdzv-endpoint or --standalone"
        meeting.remarks += [f"{name} has no effect: {reason}" for name in filter(given.get, given)]
    if flags["node_rank"] and meeting.node_rank is None:
        meeting.remarks.append(f"--node-rank has no effect: the job has no node {flags['node_rank']}")
    return meeting


def _is_static(flags: Mapping[str, Any], meeting: Meeting) -> bool:
    """With no port named, torchrun too takes a free one on a single node."""
    has_port = bool(flags["rdzv_endpoint"]) or flags["master_port"] is not None or meeting.max_nodes > 1
    return flags["rdzv_backend"] == "static" and has_port and not flags["standalone"]


def _endpoint(flags: Mapping[str, Any], meeting: Meeting) -> HostPort | None:
    static = _is_static(flags, meeting)
    if flags["rdzv_endpoint"] and not flags["standalone"]:
        return values.host_port("--rdzv-endpoint", flags["rdzv_endpoint"], STATIC_PORT if static else C10D_PORT)
    port = STATIC_PORT if flags["master_port"] is None else flags["master_port"]
    return HostPort(flags["master_addr"].strip("[]"), port) if static else None


def _plan_one_node(flags: Mapping[str, Any], meeting: Meeting) -> None:
    endpoint, static = _endpoint(flags, meeting), _is_static(flags, meeting)
    meeting.keeps_run_id = static or not (flags["standalone"] or flags["rdzv_backend"] == "static")
    if static and endpoint:
        meeting.store_host, meeting.store_port = endpoint.host, endpoint.port
    elif flags["local_addr"]:
        meeting.store_host = flags["local_addr"].strip("[]")


def _plan_several_nodes(flags: Mapping[str, Any], meeting: Meeting) -> None:
    endpoint = _endpoint(flags, meeting)
    if not meeting.supervisor and flags["rdzv_backend"] not in ("static", "c10d"):
        raise click.UsageError(
            f"--rdzv-backend={flags['rdzv_backend']} is not supported. Use c10d or static, or give --supervisor."
        )
    meeting.supervisor = meeting.supervisor or endpoint
    if meeting.supervisor is None or not meeting.supervisor.port:
        raise click.UsageError("several nodes need a place to meet. Give all the same --rdzv-endpoint=HOST:PORT.")
    # With --supervisor and no rendezvous flags, the static backend is only the default, and promises no ranks.
    named = flags["rdzv_endpoint"] or flags["master_addr"] != "127.0.0.1" or not flags["supervisor"]
    wanted = (flags["node_rank"] or 0) if _is_static(flags, meeting) and named else flags["node_rank"]
    meeting.node_rank = wanted if wanted is not None and 0 <= wanted < meeting.max_nodes else None
    if flags["local_addr"]:
        meeting.store_host = flags["local_addr"].strip("[]")
    elif _is_static(flags, meeting) and named and endpoint and meeting.node_rank == 0:
        meeting.store_host = endpoint.host
    else:
        meeting.store_host = addresses.own_address(meeting.supervisor)
    meeting.store_is_public = not addresses.is_loopback(meeting.store_host or "")


def _read_timeouts(text: str, meeting: Meeting) -> None:
    unused = []
    for pair in filter(None, map(str.strip, text.split(","))):
        key, _, value = (part.strip() for part in pair.lower().partition("="))
        if key not in _TIMEOUTS:
            unused.append(key)
        elif (seconds := values.seconds(value)) is None:
            raise click.UsageError(f"--rdzv-conf: {key}={value} is not a duration. Give seconds.")
        else:
            setattr(meeting, _TIMEOUTS[key], seconds)
    if unused:
        meeting.remarks.append(f"--rdzv-conf {', '.join(unused)} has no effect: only {', '.join(_TIMEOUTS)} are read")
