"""The lines that a launcher's log has about the life of its job."""

from __future__ import annotations

import shlex
from collections.abc import Iterable, Sequence

from nccl_supervisor.proto.text import count_text, incident_text, plain, ranks_text, seconds_text
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec, Plan

SPARE = "the job has all its nodes, so this one waits as a spare"
SPARE_WITH_OTHER_COMMAND = (
    f"{SPARE}. Its command differs from the members': if it is meant as a job of its own, give it another --job."
)
STAYS_TO_SUPERVISE = "this node gets no more ranks, and stays on to supervise the job"
NO_WORKERS_YET = "waiting for the launcher to start workers"
RESTART_FOR_OPERATOR = "restarting, since an operator has asked for it. This uses none of --max-restarts."
EXTERNAL_RESTART = "ending the workers, since an operator has asked for a restart. Their launcher counts it."
DECLINING_RESTART = "sending SIGTERM to the launcher, which has started new workers though the job is to fail"
SIDECAR_CANNOT_DECLINE_RESTART = (
    "the job was to fail, but its launcher has restarted it, and a sidecar cannot stop that"
)
BLOCKING_WAIT = (
    "blocking wait is set and takes precedence over async error handling: PyTorch runs no watchdog. "
    "Hangs are still named."
)


def incident(recorded: Incident, spec: JobSpec) -> str:
    return f"{incident_text(recorded)}\n  more: supervisor incidents {_quoted_name(spec)}"


def outcome(attempt: int, recorded: Incident) -> str:
    return f"attempt {attempt}: {recorded.outcome}"


def unasked_waiters(count: int) -> str:
    return f"{count} more wait too, and were not asked where"


def groups_left_open(ranks: Iterable[int]) -> str:
    cure = "Call it last, or use `with nccl_supervisor.process_group():`, so that pending collectives are flushed."
    return f"{ranks_text(ranks)} ended without destroy_process_group. {cure}"


def job_ended(spec: JobSpec, plan: Plan) -> str:
    return f"job {plain(spec.name)} {plan.text}"


def ended_for_spare(spec: JobSpec) -> str:
    return f"this node ran no rank of job {plain(spec.name)}: it has only waited as a spare"


def hold(seconds: float) -> str:
    return f"on hold for {seconds_text(seconds)}: no timeout runs" if seconds else "no longer on hold"


def taking_over(present: int, members: int) -> str:
    count = f": heard from {present} of {count_text(members, 'member')}" if members else ""
    return f"taking the job over from an earlier supervisor{count}"


def waiting_for_nodes(present: int, spec: JobSpec) -> str:
    wanted = spec.min_nodes if present < spec.min_nodes else spec.max_nodes
    return f"waiting to start: {present} of {wanted} nodes have come"


def waiting_for_ranks(present: int, world_size: int) -> str:
    return f"not watching yet: {present} of {world_size} ranks have come"


def with_how_to_meet(waiting: str) -> str:
    return f"{waiting}. Every node needs an agent, with the same --supervisor and --job."


def backoff(seconds: float) -> str:
    return f"attempts keep failing within a minute, so the next starts in {seconds_text(seconds)}"


def restart_for_nodes(count: int) -> str:
    return f"restarting, since {count_text(count, 'node')} more can join. This uses none of --max-restarts."


def spares_hold_back(spec: JobSpec) -> str:
    return (
        "spares do not take over while every member may still be training. If you know that those nodes are down, "
        f"run: supervisor restart {_quoted_name(spec)}"
    )


def node_left(name: str, why: str) -> str:
    return f"{plain(name)} has left the job: {plain(why)}"


def draining(name: str) -> str:
    return f"draining {plain(name)}, since an operator has asked for it. This uses none of --max-restarts."


def drain_called_off(name: str) -> str:
    return f"not draining {plain(name)} after all, since the job no longer has a node to spare"


def no_node_to_spare(name: str, spec: JobSpec) -> str:
    return f"job {spec.name} has no spare for the ranks of {plain(name)}. Start one more node with the same command"


def drain_would_lose(name: str, value: str) -> str:
    why = f"without {plain(name)} the job would shrink, and its kept {plain(value)} is split among the ranks"
    return f"{why}. That needs a working --keep-dir, or all kept steps are lost. Start a spare first"


def unknown_node(name: str, spec: JobSpec, known: Sequence[str]) -> str:
    return f"job {spec.name} has no node named {plain(name)}. It has {names_text(known)}"


def node_choice(name: str, agent: str, place: int | None) -> str:
    return f"{name}/{agent} ({'a spare' if place is None else f'node rank {place}'})"


def ambiguous_node(name: str, spec: JobSpec, choices: Sequence[str]) -> str:
    return f"several nodes of job {spec.name} are named {plain(name)}. Give one of: {plain(', '.join(choices[:8]))}"


def hand_over_cut_short(name: str, spec: JobSpec) -> str:
    limit = f"--shutdown-timeout ({spec.shutdown_timeout_s:g} s)"
    return f"{plain(name)} has not passed on its kept state within {limit}, and must leave"


def launcher_stops(attempt: int, ranks: Iterable[int]) -> str:
    return f"attempt {attempt}: the launcher is stopping {ranks_text(ranks)}"


def launcher_ended(name: str) -> str:
    return f"the launcher on {plain(name)} has ended"


def new_members(attempt: int, size: int, came: Sequence[str], went: Sequence[str], strikes: int) -> str:
    """`strikes` is 0 unless every node that went was swapped out for its faults."""
    text = f"attempt {attempt} runs on {count_text(size, 'node')}"
    text += f", now with {names_text(came)}" if came else ""
    text += f", without {names_text(went)}" if went else ""
    return text + (f", which was blamed for {strikes} hardware-like faults" if strikes else "")


def names_text(names: Sequence[str]) -> str:
    return plain(", ".join(names[:3])) + (f" and {len(names) - 3} more" if len(names) > 3 else "")


def _quoted_name(spec: JobSpec) -> str:
    return plain(shlex.quote(spec.name))
