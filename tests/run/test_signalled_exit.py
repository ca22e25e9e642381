"""Ranks that a signal sends away with status 0 have not finished."""

import pytest

LEAVES = """
import os, signal, sys, time
from nccl_supervisor.ncclext.runtime.current import monitor
told = []
def by_exit(*_):
    sys.exit(0)
def by_raise(number, frame):
    raise SystemExit
def abruptly(number, frame):
    os._exit(0)
def by_flag(number, frame):
    told.append(number)
for each in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(each, globals()[sys.argv[1]])
while not monitor.end.root_frame or monitor.channel.version == 1:
    time.sleep(0.01)
if sys.argv[2] == "never":
    by_exit(signal.SIGTERM, None)
os.kill(os.getpid(), getattr(signal, sys.argv[2]))
while not told:
    time.sleep(0.01)
"""


@pytest.mark.parametrize(
    ("handler", "name", "words"),
    [
        ("by_exit", "SIGTERM", "from a signal handler, on SIGTERM"),
        ("by_exit", "SIGUSR1", "from a signal handler, on SIGUSR1"),
        ("by_raise", "SIGUSR1", "after a signal handler had caught SIGUSR1"),
        ("abruptly", "SIGTERM", "after a signal handler had caught SIGTERM"),
        ("by_flag", "SIGTERM", "after a signal handler had caught SIGTERM"),
    ],
)
def test_it_is_said_and_the_status_stays_0(sandbox, handler, name, words):
    job = sandbox.run("--nproc-per-node=2", "--max-restarts=1", sandbox.script(LEAVES), handler, name)

    [incident] = job.acted_on
    assert (incident["kind"], incident["ranks"], incident["action"]) == ("exit", [0, 1], "none")
    assert words in incident["summary"]
    assert "it may be unfinished" in job.stderr.splitlines()[-1]


@pytest.mark.parametrize(("handler", "name"), [("by_flag", "SIGUSR1"), ("by_exit", "never")])
def test_a_script_that_goes_on_to_its_end_has_succeeded(sandbox, handler, name):
    job = sandbox.run(sandbox.script(LEAVES), handler, name)

    assert (job.acted_on, job.report["ending"]) == ([], "succeeded")
