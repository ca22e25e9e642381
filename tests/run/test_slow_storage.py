"""Real jobs on a real FUSE mount that is slower than --hang-timeout."""

import re

import pytest

from support.sandbox import NEVER, SCRIPTS
from support.slow_mount import mounted

pytestmark = pytest.mark.long

HANG_TIMEOUT_S = 2


@pytest.fixture
def mount(sandbox):
    # It must go before the sandbox does: not even SIGKILL ends a process whose request the server holds.
    with mounted(sandbox.folder / "bucket", slow="read") as made:
        yield made


def outwait_the_timeout(sandbox, mount, story):
    def waited_for_long():
        [seen] = sandbox.json("status")
        assert seen["incidents"] == [], job.log
        waits_s = re.findall(r" waited ([\d.]+) s", "".join(seen["waits"]))
        return max(map(float, waits_s), default=0) > 3 * HANG_TIMEOUT_S

    flags = ["--nproc-per-node=2", f"--hang-timeout={HANG_TIMEOUT_S}", f"--busy-timeout={NEVER}"]
    job = sandbox.start(*flags, SCRIPTS / "slow_storage.py", story, "gloo", env={"SLOW_FILE": str(mount.file)})
    job.wait_for(lambda: mount.is_holding, "rank 0 to read")
    job.wait_for(waited_for_long, "rank 1 to wait for long")
    mount.answer()
    return job


@pytest.mark.parametrize("story", ["reads", "reads_in_a_loaders_thread", "maps_with_the_gil_held"])
def test_a_rank_that_waits_for_the_mount_is_left_alone(sandbox, mount, story):
    job = outwait_the_timeout(sandbox, mount, story).finish(0)

    assert (job.acted_on, job.stdout.count("is done")) == ([], 2), job.log


def test_a_rank_that_only_has_a_file_open_there_is_idle(sandbox, mount):
    job = outwait_the_timeout(sandbox, mount, "reads_and_then_hangs").finish(1)

    assert [(incident["kind"], incident["ranks"]) for incident in job.acted_on] == [("hang", [0])]
    assert re.search(r"rank 0 is idle at .*threading.Event\(\).wait\(\)", job.stderr), job.log


def test_ranks_that_all_wait_for_the_mount_are_reported_and_go_on(sandbox, mount):
    flags = ["--nproc-per-node=2", f"--hang-timeout={HANG_TIMEOUT_S}"]
    job = sandbox.start(*flags, SCRIPTS / "slow_storage.py", "all_read", "gloo", env={"SLOW_FILE": str(mount.file)})
    job.wait_for(lambda: "ranks 0-1 are waiting for a file system at slow_storage.py" in job.stderr, "the report")
    mount.answer()

    assert [(each["kind"], each["action"]) for each in job.finish(0).report["incidents"]] == [("stall", "none")]
