"""The worker's times that others depend on, in seconds. `proto/timeouts.py` has theirs."""

POLL_S = 0.1
POLLS_PER_HEARTBEAT = 5
SILENT_AFTER_S = 1.5  # Without a heartbeat.

# Under another launcher a rank's exit is held back, so that the verdict comes before that launcher kills its peers.
EXIT_HELD_S = 5.0

KEEP_ORDER_S = 30.0  # How long keep() waits without a word.
LAST_COMMIT_S = 30.0  # If the attempt has not been ended so long after its last snapshot, its supervisor is away.
