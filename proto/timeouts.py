"""The timeouts of the agent, the supervisor and the CLI that depend on each other, in seconds.

In each group, one must be shorter than the next. The worker's are in `ncclext/shared/timeouts.py`, since it cannot
import this package. `tests/unit/test_timeouts.py` checks them all together, with those in `deploy/`.
"""

# A look at the ranks. Each waits for the one before it.
AGENT_LOOK_S = 0.8
ROUND_OF_LOOKS_S = 1.5
STATUS_LOOK_S = 2.5
CLIENT_CALL_S = 10.0  # A large job's supervisor is busiest when all its ranks wait.

# A piece of a log file, which must come within CLIENT_CALL_S too.
AGENT_LOG_READ_S = 4.0
LOG_READ_S = 5.0

# The runtime folder and its sockets, once they have been removed.
MEND_FOLDER_EVERY_S = 0.2

# A question to NCCL's RAS service.
AGENT_RAS_S = 2.0
RAS_ANSWER_S = 2.5

# A check's question to the ranks.
GPU_CLOCKS_S = 1.5
QUESTION_S = 3.0

# The fence, beyond --shutdown-timeout.
AGENT_FENCE_S = 2.0
FENCE_S = 10.0

# The teardown. The agent's three steps must fit into the supervisor's limit.
ABORT_S = 3.0
KILL_S = 120.0  # A process that is stuck in a driver takes SIGKILL only when the driver lets go.
HEALTH_CHECK_S = 10.0
TEARDOWN_S = 180.0

# The pair check. An agent reads its InfiniBand counters before each answer.
INFINIBAND_READ_S = 2.0
PAIR_ANSWER_S = 5.0  # How much longer than its limit the supervisor waits for a pair.
GLOO_PAIR_S = 8.0
AGENT_PAIR_LOAD_S = 55.0  # The first import of torch from a network file system is slow.
NCCL_PAIR_S = 60.0  # Most of it is for CUDA and NCCL to set themselves up.
PAIR_LOAD_S = 65.0
PAIR_HELPER_IDLE_S = 200.0  # A node may wait for the others to load, and then sit out two turns.

# A rank's activity is measured between two looks.
SHORTEST_MEASUREMENT_S = 0.7  # CPU time comes in ticks of 10 ms.
LOOK_EVERY_S = 1.0
LONGEST_MEASUREMENT_S = 5.0

# After a failure, the time for the other ranks to say how they failed.
LAST_WORDS_S = 1.0

# A node that goes quiet.
PING_EVERY_S = 2.0
PING_TIMEOUT_S = 2.0
BROKEN_STREAM_SHOWS_S = 6.0
DEFAULT_NODE_TIMEOUT_S = 30.0

# A supervisor that comes back.
RECONNECT_EVERY_S = 0.25
TAKEOVER_S = 3.0  # How long it waits for the members to report.

# Nodes of one job get their signals, and arrive, within a moment of each other.
TOGETHER_S = 2.0
FAREWELL_S = 6.0  # An agent whose launcher has ended waits so long for a verdict and the last report.

# The snapshot that is taken before a stop. The agent passes the signal on by itself if the supervisor does not say so.
LAST_SNAPSHOT_S = 5.0
AGENT_LAST_SNAPSHOT_S = 7.0

# Kept state on its way. A worker that waits for it gives up unless it is reminded.
REMIND_EVERY_S = 5.0
PEER_CONNECT_S = 3.0
PEER_SILENT_S = 10.0
DISK_LISTING_S = 20.0
DISK_STILL_S = 30.0

DEFAULT_SHUTDOWN_TIMEOUT_S = 30.0
DEFAULT_HANG_TIMEOUT_S = 60.0
NCCL_DEFAULT_TIMEOUT_S = 600.0


def default_busy_timeout_s(group_timeout_s: float) -> float:
    """Just under PyTorch's own, so that we speak first. 0 stands for a timeout that is unknown."""
    own_s = group_timeout_s or NCCL_DEFAULT_TIMEOUT_S
    return own_s - min(10.0, own_s / 10)


def idle_agent_patience_s(node_timeout_s: float) -> float:
    """How long an agent whose workers have ended waits for a supervisor."""
    return max(4 * node_timeout_s, 20.0)
