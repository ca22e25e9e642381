"""Which greetings a job refuses."""

from __future__ import annotations

import math

from nccl_supervisor.proto.text import plain
from nccl_supervisor.proto.transport import MAX_NAME, MAX_NODES, MAX_WORKERS
from nccl_supervisor.proto.v1.supervisor_pb2 import Hello, JobSpec
from nccl_supervisor.supervisor.core.events import RefusedError
from nccl_supervisor.supervisor.core.job.roster import Roster
from nccl_supervisor.supervisor.core.layout import MAX_RANKS, is_sound


def check_limits(hello: Hello) -> None:
    """What holds for any job."""
    spec, start = hello.job, hello.start
    names = (hello.agent_id, hello.node, spec.id, spec.name)
    checks = {
        f"names of 1 to {MAX_NAME} printable characters": all(0 < len(n) <= MAX_NAME and plain(n) == n for n in names),
        f"1 to {MAX_NODES} nodes": 1 <= spec.min_nodes <= spec.max_nodes <= MAX_NODES,
        f"1 to {MAX_WORKERS} workers a node": 1 <= hello.workers <= MAX_WORKERS,
        f"at most {MAX_RANKS} ranks": spec.max_nodes * hello.workers <= MAX_RANKS,
        "a node rank below its number of nodes": hello.node_rank < spec.max_nodes,
        "exit statuses from 1 to 255": all(0 < status < 256 for status in spec.no_restart_statuses),
        "durations that are finite and not negative": has_sound_durations(spec),
        "an attempt that fits its size": not hello.HasField("start")
        or (is_sound(start) and start.nodes <= spec.max_nodes),
    }
    for rule, holds in checks.items():
        if not holds:
            raise RefusedError(f"a job must have {rule}")


def has_sound_durations(spec: JobSpec) -> bool:
    return all(0 <= value < math.inf for field, value in spec.ListFields() if field.name.endswith("_s"))


def check_fit(hello: Hello, ours: JobSpec, roster: Roster) -> None:
    """What a node that is new to a job must have in common with the others."""
    theirs = hello.job
    if theirs.escorted != ours.escorted:
        ways = ("`supervisor run`", "`supervisor agent`")
        raise RefusedError(
            f"job {ours.name} runs under {ways[ours.escorted]}, and this node under "
            f"{ways[theirs.escorted]}. Give one of them another --job."
        )
    shapes = {
        "--nnodes": (_nodes_text(theirs), _nodes_text(ours)),
        "--nproc-per-node": (hello.workers, roster.workers),
        "--max-restarts": (theirs.max_restarts, ours.max_restarts),
    }
    for flag, (given, known) in shapes.items():
        if given != known and not ours.escorted:
            raise RefusedError(
                f"this node has {flag}={given}, but job {ours.name} has {flag}={known}. Give all the same."
            )
    commands = {node.command for node in roster.connected if node.command and node.leaving is None}
    if ours.max_nodes == 1 and not hello.joined and hello.command_digest and commands - {hello.command_digest}:
        raise RefusedError(
            f"job {ours.name} is already running, with another script or other arguments. Give this one another --job."
        )
    if len(roster.nodes) >= MAX_NODES:
        raise RefusedError(f"job {ours.name} already has {MAX_NODES} nodes, which is the limit")
    if hello.HasField("node_rank") and not hello.joined:
        rivals = (node for node in roster.connected if node.wanted_place == hello.node_rank)
        if rival := next((node for node in rivals if node.leaving is None), None):
            raise RefusedError(
                f"{plain(rival.name)} already has --node-rank={hello.node_rank}. Give each node its own."
            )


def _nodes_text(spec: JobSpec) -> str:
    return str(spec.min_nodes) if spec.min_nodes == spec.max_nodes else f"{spec.min_nodes}:{spec.max_nodes}"
