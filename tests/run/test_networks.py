"""Nodes in network namespaces of their own, with links that are cut."""

import subprocess

import pytest

from support.nodes import finish_with_the_right_weights, rank_of, verdicts, wait_until_training

pytestmark = pytest.mark.long


def test_power_loss_without_a_spare_fails_the_job_and_names_the_node(sandbox, network):
    host, guest = network.start_two("--max-restarts=1", "--rdzv-conf=join_timeout=20")  # It bounds the start too.
    network.cut(1, "everything")
    guest.process.kill()

    assert verdicts(host.finish(1)) == [("node", [rank_of(guest)])]
    assert "lost host1" in host.stderr
    assert "failed: only 1 of 2 nodes came" in host.stderr


def test_a_spare_takes_over_after_power_loss(sandbox, network):
    host, guest = network.start_two("--max-restarts=1")
    spare = network.start(2, "--max-restarts=1")
    spare.wait_for(lambda: "waits as a spare" in spare.stderr, "the spare")
    network.cut(1, "everything")
    guest.process.kill()
    wait_until_training([spare])

    finish_with_the_right_weights(sandbox, [host, spare])
    assert (verdicts(host), rank_of(spare)) == ([("node", [rank_of(guest)])], rank_of(guest))
    assert [rank["node"] for rank in host.report["ranks"]] == ["host0", "host2"]


def test_a_cut_data_path_is_the_networks_fault(sandbox, network):
    nodes = network.start_two("--max-restarts=1", "--hang-timeout=3")
    network.cut(1, "data")
    nodes[0].wait_for(lambda: "attempt 0:" in nodes[0].stderr, "the incident")
    network.heal(1)
    wait_until_training(nodes, 1)

    finish_with_the_right_weights(sandbox, nodes)
    assert verdicts(nodes[1]) == [("network", [])]


def test_a_cut_control_path_restarts_nothing(sandbox, network):
    host, guest = network.start_two("--max-restarts=1")
    network.cut(1, "control")
    guest.wait_for(lambda: "training goes on" in guest.stderr, "the guest to notice")
    host.wait_for(lambda: "unreachable" in [rank["state"] for rank in host.report["ranks"]], "the host to notice")
    with pytest.raises(subprocess.TimeoutExpired):  # Longer than --node-timeout.
        host.process.wait(4)
    network.heal(1)
    guest.wait_for(lambda: "answers again" in guest.stderr, "the guest to reconnect")

    finish_with_the_right_weights(sandbox, [host, guest])
    assert (host.report["attempt"], verdicts(host)) == (0, [])


def test_a_partition_that_heals(sandbox, network):
    host, guest = network.start_two("--max-restarts=1")
    [old_worker] = [process for process in guest.processes() if process.cmdline()[1] == "-u"]
    network.cut(1, "everything")
    host.wait_for(lambda: "1 of 2 nodes have come" in host.stderr.partition("attempt 0: node:")[2], "the verdict")
    assert old_worker.is_running()
    network.heal(1)
    wait_until_training([host, guest], 1)

    assert not old_worker.is_running()
    finish_with_the_right_weights(sandbox, [host, guest])
    assert verdicts(guest) == [("node", [rank_of(guest)])]
