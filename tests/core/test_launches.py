"""Launches that come or go at an awkward moment, or with flags that do not fit their script."""

import signal

import pytest

from nccl_supervisor.supervisor.core.events import RefusedError
from nccl_supervisor.supervisor.core.job import phases
from nccl_supervisor.supervisor.core.wording import job_log, keep_dir
from support.cluster import Cluster, outcome
from support.keeping_cluster import KeepingCluster
from support.world import Die, Enter, work

CRASH = {1: [Enter(), Die()], "rest": [Enter(), Enter()]}
LONG = {"rest": [Enter(), work(20), Enter()]}


def backing_off(**settings):
    job = Cluster(*[CRASH] * 6, nodes=2, max_restarts=9, **settings)
    return job.run(60, until=lambda: job.job.attempt == 5 and job.job.phase == phases.BACKOFF)


def test_a_members_signal_during_a_back_off_stops_the_job():
    job = backing_off()
    job["b"].leave(signal=signal.SIGTERM)

    assert outcome(job.run_to_end(within_s=1)) == ("stopped", 5, 143)
    assert job["a"].exit_status == 143


@pytest.mark.parametrize("leaver", ["b", "c"])
def test_with_a_spare_it_goes_on_after_either_has_left(leaver):
    job = backing_off(spares=1)
    job[leaver].leave(signal=signal.SIGTERM)

    assert outcome(job.run_to_end()) == ("succeeded", 6, 0)


def test_a_second_job_of_one_node_and_one_name_is_refused():
    job = Cluster(LONG, hello={"command_digest": "first"}).run(1)

    with pytest.raises(RefusedError, match="already running, with another script or other arguments"):
        job.add_node(command_digest="second")


@pytest.mark.parametrize(
    ("nodes", "digest", "words"),
    [(1, "first", job_log.SPARE), (1, "", job_log.SPARE), (2, "second", job_log.SPARE_WITH_OTHER_COMMAND)],
)
def test_a_spare_does_not_pass_for_a_launch_that_ran(nodes, digest, words):
    job = Cluster(LONG, nodes=nodes, hello={"command_digest": "first"}).run(1)
    spare = job.add_node(command_digest=digest)
    job.run_to_end()

    assert spare.notices == [words, job_log.ended_for_spare(job.spec), "job job succeeded"]
    assert job.log == ["job job succeeded"]


@pytest.mark.parametrize(("keep_every_s", "told_while_running"), [(10, 1), (900, 0)])
def test_a_keep_dir_that_the_script_does_not_use_is_mentioned_once(keep_every_s, told_while_running):
    job = Cluster({"rest": [Enter(), work(650), Enter()]}, ranks=1, keep_every_s=keep_every_s)
    assert keep_dir.UNUSED not in job.run(590).log
    assert job.run(20).log.count(keep_dir.UNUSED) == told_while_running

    job.run_to_end()
    assert job.log.count(keep_dir.UNUSED) == 1


def test_one_that_it_uses_is_not():
    job = KeepingCluster(keep_every_s=2).run(10).command("STOP")
    job.run_to_end()

    assert job.folder.steps
    assert keep_dir.UNUSED not in job.log
