"""NCCL faults, replayed where there is no GPU.

Each file in tests/recorded is the evidence of one GPU test in tests/run/test_faults.py (H200, torch 2.11), a rank
a line, without stacks and empty fields.
"""

import json
from pathlib import Path

import pytest
from google.protobuf.json_format import ParseDict

from nccl_supervisor.proto.v1.observation_pb2 import RankObservation
from nccl_supervisor.supervisor.core.diagnosis.diagnose import diagnose
from nccl_supervisor.supervisor.core.diagnosis.limits import Limits
from nccl_supervisor.supervisor.core.diagnosis.snapshot import RankView, Snapshot
from nccl_supervisor.supervisor.core.wording.verdicts import describe
from support.cluster import named

ENUMS = {"phase", "state", "blocked", "doing", "kind", "origin"}
AS_RECORDED = Limits(hang_timeout_s=2, busy_timeout_s=20)
PATIENT = Limits(hang_timeout_s=60, busy_timeout_s=600)


def shout_enums(fields):
    return {name: value.upper() if name in ENUMS else value for name, value in fields.items()}


def replay(name, limits):
    lines = (Path(__file__).parents[1] / "recorded" / f"{name}.jsonl").read_text().splitlines()
    ranks = [ParseDict(json.loads(line, object_hook=shout_enums), RankObservation()) for line in lines]
    failed = any(seen.heartbeat.watchdog_error or seen.look.HasField("error") for seen in ranks)
    views = {seen.rank: RankView(seen.rank, "node-a", seen, seen.look) for seen in ranks}
    return diagnose(Snapshot(views, failed), limits)


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "words"),
    [
        ("gpu_never_starts", "hang", [1], "the GPU of rank 1 on node-a never started all_reduce #4"),
        ("blocking_wait_hang", "hang", [1], "never reached all_reduce #4"),
        ("connecting", "hang", [1], "never reached all_reduce #1 of group 1"),
        ("chain", "hang", [3], "never reached all_reduce #2 of group 2 (ranks 2-3)"),
    ],
)
def test_a_hang_needs_its_timeout(name, kind, ranks, words):
    found = replay(name, AS_RECORDED)

    assert named(found.verdict) == (kind, ranks)
    assert words in describe(found.verdict, found.snapshot).summary
    assert replay(name, PATIENT).verdict is None


@pytest.mark.parametrize(
    ("name", "kind", "ranks", "words"),
    [
        ("watchdog_timeout", "hang", [1], "PyTorch's own timeout"),
        ("watchdog_comm_error", "network", [], "No rank is missing"),
        ("cuda_out_of_memory", "crash", [1], "CUDA ran out of memory"),
        ("both_receive", "deadlock", [1, 2], "One side must send"),
        ("crossed_groups", "deadlock", [1], "in the same order"),
    ],
)
def test_proof_needs_none(name, kind, ranks, words):
    found = replay(name, PATIENT)

    assert named(found.verdict) == (kind, ranks)
    assert words in describe(found.verdict, found.snapshot).hint
