"""The words for how a job has ended, and for what was done about an incident."""

from __future__ import annotations

from collections.abc import Sequence

from nccl_supervisor.proto.text import count_text, plain, resumption_text, seconds_text, signal_text
from nccl_supervisor.proto.v1.report_pb2 import Incident, Report
from nccl_supervisor.proto.v1.supervisor_pb2 import JobSpec, Plan

ALL_NODES_LOST = "no node of the job can be reached"
LEFT_ON_SIGNAL = "its ranks left on a signal, so it may be unfinished"
REACHED_AGAIN = "the nodes were reached again, and the job went on"

_ENDINGS = {
    Report.OPERATOR: "was stopped by an operator",
    Report.NO_WORKERS: "has ended without a worker to watch",
    Report.STATUS_UNKNOWN: "has ended: its status is unknown",
}
_NOTED = {
    Incident.EXIT: "every rank has ended with status 0, so the job ends, though training may be unfinished",
    Incident.STRAGGLER: "training goes on",
    Incident.HANG: "nothing was stopped",
    Incident.STALL: "nothing was stopped, and the time counts as lost",
    Incident.NODE: "it takes no part in the next attempt",
    Incident.MISMATCH: "it returned without an error and the job has finished, so its results may be wrong",
    Incident.SLOWDOWN: "training goes on",
}
FOUND_AT_THE_END = "it was found as the attempt ended, and that attempt's results may be wrong"


def ending(plan: Plan) -> str:
    """To follow the job's name in a sentence."""
    match plan.cause:
        case Report.FINISHED:
            after = f" after {count_text(plan.restarts, 'restart')}" if plan.restarts else ""
            return f"ended with status 0{after}, but {plan.reason}" if plan.reason else f"succeeded{after}"
        case Report.SIGNAL:
            return f"was stopped by {signal_text(plan.exit_status - 128)}"
        case Report.LAUNCHER:
            return f"failed with status {plan.exit_status}" if plan.exit_status else "was stopped by its launcher"
    return _ENDINGS.get(plan.cause) or (f"failed: {plan.reason}" if plan.reason else "failed")


def too_few_nodes(present: int, spec: JobSpec) -> str:
    return f"only {present} of {spec.min_nodes} nodes came in {seconds_text(spec.join_timeout_s)}"


def node_left(name: str, why: str) -> str:
    return f"{plain(name)}: {plain(why)}"


def no_confirmation(names: Sequence[str]) -> str:
    return f"{plain(', '.join(names[:3]))} did not confirm that its workers have ended"


def first_outcome(incident: Incident, spec: JobSpec, restarts: int, max_restarts: int) -> str:
    """For any result that an incident can begin with."""
    match incident.result:
        case Incident.RESTARTING:
            return f"restarting ({restarts} of {max_restarts})"
        case Incident.TRAINING_WAS_OVER:
            returned = "every script had" if incident.action == Incident.NONE else "not every script is known to have"
            return f"ended the job without a restart; {returned} returned"
        case Incident.OUT_OF_REACH:
            return "nothing was ended or started, since those nodes may still be training"
        case Incident.NO_RESTART_LEFT:
            return _no_restart_left(spec, max_restarts)
        case Incident.TOLD_TO_FAIL:
            return f"not restarted: {_flag_for(incident.kind)} is `fail`"
        case Incident.BAD_AGAIN:
            return "not restarted: the numbers went bad here before the last restart too"
        case Incident.ASKED_NOT_TO_RESTART:
            return "not restarted: the script has asked for that with its exit status (--no-restart-status)"
        case Incident.TOO_MANY_REPEATS:
            unused = count_text(max_restarts - restarts, "restart")
            return f"not restarted: --max-repeats is {spec.max_repeats}, so the job ends with {unused} unused"
    return _NOTED[incident.kind]


def goes_on(kind: Incident.Kind.ValueType, spec: JobSpec) -> str:
    """After a fault that a flag could have us act on."""
    if kind == Incident.MISMATCH:
        is_told_to = spec.on_wrong_collective == JobSpec.REPORT
        return "training goes on" + (f", since {_flag_for(kind)} is `report`" if is_told_to else "")
    return f"training goes on. With {_flag_for(kind)}=restart, it would go back to the last good step."


def _flag_for(kind: Incident.Kind.ValueType) -> str:
    return "--on-wrong-collective" if kind == Incident.MISMATCH else "--on-bad-numbers"


def restarted(restarts: int, max_restarts: int, *, aborted: int, killed: int) -> str:
    how, count = ("aborted", aborted) if aborted else ("killed", killed)
    ended = f"{how} {count_text(count, 'rank')} and " if count else ""
    return f"{ended}restarted ({restarts} of {max_restarts})"


def recovered(incident: Incident) -> str:
    resumption = _resumption(incident)
    before = incident.outcome.removesuffix(resumption)
    return f"{before}; training again after {seconds_text(incident.recovery_s)}{resumption}"


def resumed(incident: Incident) -> str:
    return incident.outcome + _resumption(incident)


def not_restarted(plan: Plan) -> str:
    return f"not restarted: the job {plan.text}"


def _resumption(incident: Incident) -> str:
    return f"; {resumption_text(incident.resumption)}" if incident.HasField("resumption") else ""


def _no_restart_left(spec: JobSpec, max_restarts: int) -> str:
    if spec.escorted:
        advice = ". `supervisor agent --max-restarts=N` starts the whole command again." * (not max_restarts)
        return f"ended the workers; their launcher has no restart left{advice}"
    if max_restarts != spec.max_restarts:
        return f"no restart is left ({max_restarts} used)"
    if spec.max_restarts:
        return f"no restart is left (--max-restarts={spec.max_restarts})"
    return "not restarted: --max-restarts is 0. Raise it if the script resumes from a checkpoint."
