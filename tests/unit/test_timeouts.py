"""Each chain of timeouts that depend on each other, from the shortest to the longest."""

import itertools
import re

import pytest

from nccl_supervisor.ncclext.shared import timeouts as worker
from nccl_supervisor.proto import timeouts as t
from support.sandbox import REPOSITORY

SLURM_KILL_WAIT_S = 30


def number_in(path, key):
    return float(re.search(rf"{key}([0-9]+)", (REPOSITORY / "deploy" / path).read_text())[1])


CHAINS = {
    "look": [t.AGENT_LOOK_S, t.ROUND_OF_LOOKS_S, t.STATUS_LOOK_S, t.CLIENT_CALL_S],
    "RAS": [t.AGENT_RAS_S, t.RAS_ANSWER_S],
    "fence": [t.AGENT_FENCE_S, t.FENCE_S],
    "teardown": [t.ABORT_S + t.KILL_S + t.HEALTH_CHECK_S, t.TEARDOWN_S],
    "pair's answer": [t.INFINIBAND_READ_S, t.PAIR_ANSWER_S],
    "pair check": [
        t.AGENT_PAIR_LOAD_S + 2 * t.INFINIBAND_READ_S,
        t.PAIR_LOAD_S,
        t.PAIR_LOAD_S + 2 * (t.NCCL_PAIR_S + t.PAIR_ANSWER_S),
        t.PAIR_HELPER_IDLE_S,
    ],
    "heartbeat": [worker.POLL_S * worker.POLLS_PER_HEARTBEAT, worker.SILENT_AFTER_S],
    "activity": [t.SHORTEST_MEASUREMENT_S, t.LOOK_EVERY_S, t.LONGEST_MEASUREMENT_S],
    "last words": [t.LAST_WORDS_S + t.ROUND_OF_LOOKS_S, worker.EXIT_HELD_S],
    "lost node": [
        t.PING_EVERY_S + t.PING_TIMEOUT_S,
        t.BROKEN_STREAM_SHOWS_S,
        t.DEFAULT_NODE_TIMEOUT_S,
        t.idle_agent_patience_s(t.DEFAULT_NODE_TIMEOUT_S),
    ],
    "takeover": [t.RECONNECT_EVERY_S, t.TAKEOVER_S, t.CLIENT_CALL_S],
    "leaving": [t.TOGETHER_S, t.FAREWELL_S],
    "last snapshot": [t.LAST_SNAPSHOT_S, t.AGENT_LAST_SNAPSHOT_S, worker.LAST_COMMIT_S],
    "fetch": [t.PEER_CONNECT_S, t.PEER_SILENT_S, t.DEFAULT_SHUTDOWN_TIMEOUT_S],
    "restore": [t.REMIND_EVERY_S, t.DISK_LISTING_S, worker.KEEP_ORDER_S],
    "hang": [t.DEFAULT_HANG_TIMEOUT_S, t.default_busy_timeout_s(0), t.NCCL_DEFAULT_TIMEOUT_S],
    "Slurm": [number_in("slurm/train.sbatch", "--shutdown-timeout="), SLURM_KILL_WAIT_S],
    **{
        path: [
            t.AGENT_LAST_SNAPSHOT_S + 2 * number_in(f"kubernetes/{path}", "--shutdown-timeout="),
            number_in(f"kubernetes/{path}", "terminationGracePeriodSeconds: "),
        ]
        for path in ("run/job.yaml", "sidecar/job.yaml", "kubeflow/trainjob.yaml")
    },
}


@pytest.mark.parametrize("name", CHAINS)
def test_each_timeout_is_shorter_than_the_one_that_waits_for_it(name):
    assert all(shorter < longer for shorter, longer in itertools.pairwise(CHAINS[name])), CHAINS[name]
