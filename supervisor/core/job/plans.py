"""What can follow an attempt: another one, or one of the ways in which a job ends."""

from __future__ import annotations

import signal

from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import Leaving, Plan
from nccl_supervisor.supervisor.core.wording import endings


def is_ending(plan: Plan) -> bool:
    return plan.state in (Report.SUCCEEDED, Report.FAILED, Report.STOPPED)


def restart() -> Plan:
    return Plan()


def success(restarts: int, doubt: str = "") -> Plan:
    return _worded(Plan(state=Report.SUCCEEDED, cause=Report.FINISHED, restarts=restarts, reason=doubt, final=True))


def failure(cause: Report.Cause.ValueType, reason: str = "", exit_status: int = 1) -> Plan:
    return _worded(Plan(state=Report.FAILED, exit_status=exit_status, cause=cause, reason=reason, final=True))


def stop_by_operator(number: int = signal.SIGTERM) -> Plan:
    return _worded(Plan(state=Report.STOPPED, exit_status=128 + number, cause=Report.OPERATOR, final=True))


def stop_by_signal(number: int, *, final: bool) -> Plan:
    return _worded(Plan(state=Report.STOPPED, exit_status=128 + number, cause=Report.SIGNAL, final=final))


def stop_without_status(cause: Report.Cause.ValueType) -> Plan:
    """For a job that another launcher runs, which has the last word on whether it is over."""
    return _worded(Plan(state=Report.STOPPED, cause=cause))


def ending_without(node_name: str, leaving: Leaving) -> Plan:
    """How the job ends if it cannot go on without a node that leaves."""
    if leaving.signal:
        return stop_by_signal(leaving.signal, final=True)
    return failure(Report.NODE_LEFT, endings.node_left(node_name, leaving.reason))


def all_nodes_lost() -> Plan:
    return failure(Report.ALL_NODES_LOST, endings.ALL_NODES_LOST)


def _worded(plan: Plan) -> Plan:
    plan.text = endings.ending(plan)
    return plan
