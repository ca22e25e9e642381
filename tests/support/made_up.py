"""Reports and observations of jobs that never ran, for the tests of the displays."""

from nccl_supervisor.proto.v1.observation_pb2 import RankObservation
from nccl_supervisor.proto.v1.report_pb2 import RankStatus, Report

STARTED_AT = 1_800_000_000
WAITS_AT = {"file": "/code/train.py", "line": 88, "function": "main", "source": "loss.backward()"}
STUCK_AT = {"file": "/code/data.py", "line": 41, "function": "fetch", "source": "self.ready.wait()"}


def training(ranks=4, **fields):
    span = {"started_at": STARTED_AT, "training_at": STARTED_AT + 100}
    times = {"started_at": STARTED_AT, "updated_at": STARTED_AT + 1000, "training_s": 900, "attempts": [span]}
    report = Report(**{"job": "llama", "id": "1", "state": "RUNNING", "max_restarts": 3} | times | fields)
    for rank in range(ranks):
        report.ranks.add(rank=rank, node=f"node-{rank // 8}", pid=1000 + rank, state="RUNNING", collectives_per_s=5)
    return report


def stuck(ranks, culprit, **fields):
    wait = f"the others have waited 12 s for rank {culprit} in all_reduce #93 of the default group (acting in 48 s)"
    report = training(ranks, waits=[wait], longest_wait_s=12, **fields)
    for each in report.ranks:
        if each.rank == culprit:
            each.MergeFrom(type(each)(site=STUCK_AT))
        else:
            each.MergeFrom(type(each)(state="WAITING", waits_for=[culprit], site=WAITS_AT))
    return report


def seen_at(rank, *frames, **look):
    """The frames are given innermost first."""
    look = {"site": frames[0], "stacks": [{"thread": "main", "frames": frames}]} | look
    return RankObservation(rank=rank, heartbeat={"phase": "TRAINING"}, look=look)


def all_reduces(last, state="FINISHED"):
    usual = {"backend": "nccl", "group": "0", "op": "all_reduce", "inputs": [{"sizes": [8], "dtype": "Float"}]}
    return [usual | {"seq": seq, "state": state if seq == last else "FINISHED"} for seq in range(last - 4, last + 1)]


def hang(attempt=0, culprit=2, **fields):
    evidence = [seen_at(culprit, STUCK_AT, WAITS_AT, collectives=all_reduces(92))]
    evidence += [seen_at(rank, WAITS_AT, collectives=all_reduces(93, "RUNNING")) for rank in {0, 1, 2, 3} - {culprit}]
    return {
        "attempt": attempt,
        "kind": "HANG",
        "ranks": [culprit],
        "action": "RESTART",
        "summary": f"rank {culprit} on node-0 never reached all_reduce #93 of the default group",
        "outcome": "restarted",
        "at": STARTED_AT + 500 + attempt,
        "lost_s": 65,
        "evidence": {"ranks": evidence},
    } | fields


def with_ranks(report, ranks=None, **fields):
    """Changes these ranks, or all."""
    for rank in range(len(report.ranks)) if ranks is None else ranks:
        changes = RankStatus(**fields)
        for name in fields:
            setattr(report.ranks[rank], name, getattr(changes, name))
    return report


def all_lost(at=STARTED_AT + 900):
    incident = {"kind": "NODE", "ranks": range(4), "action": "FAIL", "result": "OUT_OF_REACH", "at": at}
    ending = {"ending_cause": "ALL_NODES_LOST", "ending_reason": "every node is lost", "exit_status": 1}
    return with_ranks(training(state="FAILED", incidents=[incident], **ending), state="UNREACHABLE")
