"""Where the next attempt's state comes from when nodes die, leave or are drained, and when --keep-dir is written."""

import contextlib
import random
import re
import signal

import pytest

from nccl_supervisor.proto.v1.supervisor_pb2 import ControlRequest
from nccl_supervisor.supervisor.core.events import RefusedError
from support.cluster import outcome
from support.keeping_cluster import KeepingCluster, SharedFolder
from support.world import Die, Enter, work

TERMINATED = 128 + signal.SIGTERM


def training(*attempts, **settings):
    return KeepingCluster(*attempts, **settings).run(10)


def drain(cluster, letter):
    return cluster.command(ControlRequest.DRAIN, node=f"node-{letter}")


def source(resumption):
    return re.sub(r"^at step [\d,]+,? |; [^;]* lost$", "", resumption)


def said(cluster, text):
    return [line for line in cluster.log if text in line]


def test_a_drain_loses_no_step_and_uses_no_restart():
    cluster = drain(training(shards=2, spares=1, max_restarts=0), "b")
    assert cluster.resumption(1).endswith(" from memory, rank 1 from node-b; no step lost")
    assert (cluster.run(1)["b"].exit_status, cluster.report.restarts, cluster.incidents) == (0, 0, [])


def test_an_elastic_job_shrinks_for_a_drain_and_a_spare_just_leaves():
    cluster = training(ranks=3, nodes=3, spares=1, min_nodes=2, last_call_s=1)
    assert (drain(cluster, "d").run(1)["d"].exit_status, cluster.report.attempt) == (0, 0)
    assert drain(cluster, "b").resumption(1).endswith(" on another number of ranks from memory; no step lost")
    with pytest.raises(RefusedError, match="has no spare for the ranks of node-c"):
        drain(cluster, "c")


def test_a_drain_that_would_lose_the_shards_is_refused():
    with pytest.raises(RefusedError, match="would shrink, and its kept model is split among the ranks"):
        drain(training(shards=2, min_nodes=1), "b")
    assert drain(training(shards=2, min_nodes=1, keep_every_s=600), "b").resumption(1).endswith("no step lost")


def test_a_drained_node_stays_until_its_state_has_been_restored():
    cluster = training(shards=2, spares=2)
    cluster["a"].ignores = {"keep"}  # Its worker is slow to come to keep().
    drain(cluster, "b").run(90, until=lambda: cluster["c"].digests).run(5)
    assert cluster["c"].digests
    cluster["a"].ignores = set()
    cluster["c"].lose_power()
    assert source(cluster.resumption(2)) == "from memory, rank 1 from node-b"


def test_each_write_names_the_step_that_training_has_gone_on_from():
    folder = KeepingCluster(keep_every_s=5).run(13).folder
    older, newer = sorted(folder.manifests)
    again = KeepingCluster(keep_every_s=5, folder=folder)
    again.damaged_steps = {folder.manifests[newer]}
    again.run(8)
    assert folder.parents == [0, older, older]


def test_a_drain_is_called_off_if_the_spare_goes_first():
    cluster = drain(training(shards=2, spares=1), "b")
    cluster["c"].lose_power()
    step = cluster.step
    assert cluster.run(10).step > step + 10
    assert (cluster.report.attempt, len(said(cluster, "not draining node-b after all"))) == (0, 1)


def test_a_drained_node_that_was_cut_off_does_not_come_back_as_a_spare():
    cluster = training(spares=1)
    cluster["b"].ignores = {"leave", "end"}
    drain(cluster, "b").resumption(1)
    cluster["b"].disconnect()
    cluster["b"].ignores = set()
    assert (cluster.reconnect().run(2)["b"].exit_status, list(cluster.report.spares)) == (0, [])


@pytest.mark.parametrize("why", [{"signal": signal.SIGTERM}, {"unfit": True, "reason": "a bad GPU"}])
def test_a_node_that_must_leave_hands_over_first(why):
    cluster = training(shards=2, spares=1)
    cluster["b"].leave(**why)
    assert source(cluster.resumption(1)) == "from memory, rank 1 from node-b"
    assert not cluster.run(1)["b"].alive


def test_a_hand_over_ends_with_the_grace_time():
    cluster = training(shards=2, spares=1, shutdown_timeout_s=10)
    cluster["c"].ignores = {"keep"}
    cluster["b"].leave(signal=signal.SIGTERM)
    assert cluster.run(9)["b"].alive
    assert not cluster.run(6)["b"].alive
    assert said(cluster, "node-b has not passed on its kept state within --shutdown-timeout (10 s)")


@pytest.mark.parametrize("drained", [True, False])
def test_the_supervisors_host_stays_on(drained):
    cluster = KeepingCluster(shards=2)
    cluster.add_node("h", hosts_supervisor=True)
    drain(cluster.run(5), "b").resumption(1)
    cluster.add_node("i")
    if drained:
        drain(cluster.run(5), "h")
    else:
        cluster.run(5)["h"].leave(unfit=True, reason="a bad GPU")
    assert source(cluster.resumption(2)) == "from memory, rank 1 from node-h"
    assert (cluster.run(60)["h"].alive, cluster["h"].running, cluster["h"].digests) == (True, False, set())


@pytest.mark.parametrize(
    ("shards", "expected"),
    [
        (1, "from memory, ranks 2-3 from replicas"),
        (2, "from memory, ranks 2-3 from replicas"),
        (4, "not from memory, since no other node had rank 2's shard of model"),
    ],
)
def test_a_dead_node_is_replaced_from_replicas_where_there_are_any(shards, expected):
    cluster = training(ranks=4, shards=shards, spares=1)
    cluster["b"].lose_power()
    assert source(cluster.resumption(1)) == expected


def test_a_node_that_dies_with_its_neighbour_has_no_private_state_left():
    cluster = training(ranks=4, nodes=4, spares=2)
    cluster["b"].lose_power()
    cluster["d"].lose_power()
    assert source(cluster.resumption(1)) == "not from memory, since nothing was kept for ranks 1, 3"


def test_replicas_stand_in_for_a_giver_that_fails():
    cluster = training(spares=1)
    cluster["b"].gives = False
    assert source(drain(cluster, "b").resumption(1)) == "from memory, rank 1 from replicas"


def test_keep_dir_is_written_at_its_interval_and_when_the_job_is_stopped():
    cluster = KeepingCluster(shards=2, keep_every_s=10).run(35)
    assert (len(cluster.folder.steps), cluster.report.keeping.written_step) == (3, cluster.folder.steps[-1])
    report = cluster.command(ControlRequest.STOP).run_to_end(10)
    assert (outcome(report)[0], cluster.folder.steps[-1]) == ("stopped", cluster["a"].said[0].step)


def test_a_preempted_job_writes_its_last_step_and_the_next_launch_resumes_there():
    cluster = training(shards=2, keep_every_s=600)
    for agent in cluster.agents.values():
        agent.leave(signal=signal.SIGTERM)
    assert outcome(cluster.run_to_end(10)) == ("stopped", 0, TERMINATED)
    assert cluster.folder.steps == [reached := cluster["a"].said[0].step]
    again = KeepingCluster(shards=2, keep_every_s=600, folder=cluster.folder)
    assert again.resumption(0) == f"at step {reached} from --keep-dir"


def test_a_job_that_fails_writes_its_last_step_and_one_that_succeeds_retires_its_own():
    crash = {0: [Enter(), work(8), Die(1)], "rest": [Enter(), work(100)]}
    failed = KeepingCluster(crash, max_restarts=0, keep_every_s=600)
    assert (outcome(failed.run_to_end())[0], len(failed.folder.steps)) == ("failed", 1)
    succeeded = KeepingCluster({"rest": [Enter(), work(8), Enter()]}, keep_every_s=3, folder=failed.folder)
    assert outcome(succeeded.run_to_end())[0] == "succeeded"
    assert succeeded.folder.retired == succeeded.folder.manifests.keys()


def test_a_damaged_step_is_passed_over_by_all_ranks():
    cluster = KeepingCluster(shards=2, spares=1, keep_every_s=5).run(13)
    older, newer = cluster.folder.steps
    cluster.damaged_steps = {newer}
    cluster.folder.trouble = "No space left on device"
    cluster["b"].lose_power()
    assert cluster.resumption(1).startswith(f"at step {older} from --keep-dir, since no other node had rank 1's shard")
    assert said(cluster, "passing over a step in --keep-dir: on rank 0, a file does not match its checksum")


def test_from_disk_means_the_scripts_own_checkpoint():
    cluster = KeepingCluster(keep_every_s=5).run(13).command(ControlRequest.RESTART, from_disk=True)
    written = set(cluster.folder.manifests)
    assert cluster.resumption(1).startswith("at step 0, not from memory, since an operator asked for --from-disk")
    assert cluster.folder.retired == written != set()


def test_a_disk_that_fails_is_told_once_and_used_again():
    cluster = KeepingCluster(keep_every_s=5)
    cluster.folder.trouble = "No space left on device"
    assert "No space left" in cluster.run(30).report.keeping.keep_dir_trouble
    assert (len(said(cluster, "No space left on device. Training goes on.")), cluster.step > 50) == (1, True)
    cluster.folder.trouble = ""
    assert (cluster.run(7).report.keeping.keep_dir_trouble, len(said(cluster, "wrote step"))) == ("", 1)


def test_a_disk_that_hangs_delays_the_start_and_the_end_for_a_bounded_time():
    folder = SharedFolder()
    folder.hangs = True
    cluster = KeepingCluster(keep_every_s=600, shutdown_timeout_s=10, folder=folder).run(30)
    assert said(cluster, "cannot use --keep-dir: the disk has not answered for 20 s. Training goes on.")
    assert outcome(cluster.command(ControlRequest.STOP).run(60).report)[0] == "stopping"  # Nothing presses yet.
    cluster["a"].leave(signal=signal.SIGTERM)
    assert outcome(cluster.run_to_end(12))[0] == "stopped"
    assert said(cluster, "it takes longer than --shutdown-timeout (10 s). Step")


def test_shards_go_through_keep_dir_when_the_job_grows():
    cluster = training(shards=4, max_nodes=3, last_call_s=1, keep_every_s=600)
    cluster.add_node()
    resumption = cluster.resumption(1)
    assert "from --keep-dir, since the job went from 2 to 3 ranks" in resumption
    assert resumption.endswith("no step lost")


@pytest.mark.parametrize("seed", [*range(20), 61, 156, 231])
def test_random_troubles_never_mix_steps_or_leave_a_job_stuck(seed):
    """The simulation itself checks each restore and each manifest."""
    dice = random.Random(seed)
    settings = {"shards": dice.choice([1, 2, 6]), "min_nodes": dice.choice([2, 3]), "lag": lambda: dice.random() / 8}
    settings |= {"keep_every_s": 4} if seed % 2 else {}
    cluster = training(ranks=6, nodes=3, spares=1, max_restarts=50, last_call_s=1, **settings)
    for _ in range(8):
        cluster.add_node()
        cluster.run(dice.choice([0.3, 0.6, 1, 6])).reconnect()
        node = dice.choice([each for each in cluster.agents.values() if each.alive and not each.state.leaving])
        match dice.randrange(7):
            case 0:
                node.lose_power()
            case 1 if not any(each.alive and each.state.leaving for each in cluster.agents.values()):
                node.leave(signal=signal.SIGTERM)
            case 2:
                node.leave(unfit=True, reason="a bad GPU")
            case 3:
                with contextlib.suppress(RefusedError):
                    drain(cluster, node.name[-1])
            case 4:
                node.disconnect()
            case 5:
                cluster.kill_supervisor(keep_state=dice.random() < 0.5).reconnect().await_takeover()
    step = cluster.reconnect().run(50).step
    assert cluster.run(5).report.keeping.kept_step > step, "\n".join(node.notices)
    assert [each.name for each in cluster.agents.values() if each.alive and each.state.leaving] == []
