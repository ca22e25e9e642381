"""The pair check with real helpers: between two testers, and in jobs whose links are cut or throttled."""

import asyncio
import os

import psutil
import pytest

from nccl_supervisor.agent.launched.launch import Launch, LogSettings
from nccl_supervisor.agent.launched.pair_check import PairTester
from nccl_supervisor.proto.v1.pair_check_pb2 import PairOrder
from support.keeping_job import KeepingJob
from support.nodes import verdicts
from support.sandbox import BACKENDS, DEADLINE_S, SCRIPTS, python_path, wait_for


class Side:
    """What the agent of one node has."""

    def __init__(self, name, sysfs, **variables):
        # NCCL lets ranks share a GPU only if they seem to be on different machines.
        variables |= {"NCCL_HOSTID": name, "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", **variables}
        launch = Launch([], environment, 1, "", "", False, "", "127.0.0.1", 0, False, LogSettings())
        self._answers = asyncio.Queue()
        self.tester = PairTester(launch, self._answers.put_nowait, sysfs)

    async def obey(self, **order):
        self.tester.obey(PairOrder(**order))
        return await asyncio.wait_for(self._answers.get(), DEADLINE_S)

    def meet(self, order_id, store, *, is_first, limit_s=DEADLINE_S - 5):  # So that its answer says what failed.
        address = {"store_host": store.store_host, "store_port": store.store_port}
        return self.obey(id=order_id, meet={"is_first": is_first, "limit_s": limit_s, **address})


def connections_to(port):
    return {each.laddr for each in psutil.net_connections("tcp") if each.raddr and each.raddr.port == port}


async def meet_with_the_guest_early(order_id, host, guest, store):
    """It then reaches the store of the host's last meeting, if that is still there."""
    before = connections_to(store.store_port)
    early = asyncio.create_task(guest.meet(order_id, store, is_first=False))
    await asyncio.to_thread(wait_for, lambda: early.done() or connections_to(store.store_port) - before, "the guest")
    return await asyncio.gather(host.meet(order_id, store, is_first=True), early)


def write_port(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@pytest.mark.parametrize("backend", BACKENDS)
def test_helpers_meet_again_after_a_meeting_that_was_given_up(backend, tmp_path):
    port = tmp_path / "mlx5_0" / "ports" / "1"
    write_port(port, {"state": "4: ACTIVE", "rate": "400 Gb/sec (4X NDR)", "counters/port_xmit_data": 99})
    write_port(port / "counters", {"symbol_error": 7, "link_downed": 0, "port_rcv_errors": "N/A (no PMA)"})

    async def check():
        others = set(psutil.Process().children(recursive=True))
        a, b = Side("a", tmp_path), Side("b", tmp_path / "none")
        try:
            stores = await asyncio.gather(*(side.obey(id=1, load={"nccl": backend == "nccl"}) for side in (a, b)))
            assert [store.trouble for store in stores] == ["", ""]
            alone = await a.meet(2, stores[0], is_first=True, limit_s=1)
            assert (alone.failure or alone.trouble).endswith(" in 1 s")
            write_port(port, {"counters/symbol_error": 12, "hw_counters/local_ack_timeout_err": 3})
            for order_id, host, guest, store in ((3, a, b, stores[0]), (4, b, a, stores[1])):
                meetings = host.meet(order_id, store, is_first=True), guest.meet(order_id, store, is_first=False)
                answers = await asyncio.gather(*meetings)
                assert all(answer.id == order_id and answer.all_reduce_s > 0 for answer in answers), answers
            if backend == "gloo":  # The store is the same for both.
                again = await meet_with_the_guest_early(5, b, a, stores[1])
                assert all(answer.all_reduce_s > 0 for answer in again), again
            helpers = set(psutil.Process().children(recursive=True)) - others
        finally:
            await asyncio.gather(a.tester.close(), b.tester.close())
        assert helpers and not any(process.is_running() for process in helpers)
        return answers

    without_ports, with_ports = asyncio.run(check())
    [seen] = with_ports.ports
    assert (seen.name, seen.state, seen.rate, without_ports.ports) == ("mlx5_0:1", "ACTIVE", "400 Gb/sec (4X NDR)", [])
    errors = [(each.name, each.count, each.rise) for each in seen.errors]
    assert errors == [("symbol_error", 12, 5), ("local_ack_timeout_err", 3, 3)]


def test_a_helper_that_cannot_start_says_why_and_reports_no_failure(tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('libtorch is missing')")

    async def check():
        side = Side("a", tmp_path, PYTHONPATH=python_path(tmp_path))
        try:
            return await side.obey(id=1, load={})
        finally:
            await side.tester.close()

    answer = asyncio.run(check())
    assert (answer.trouble, answer.failure) == ("its helper has ended (ImportError: libtorch is missing)", "")


def cut_off_host1(sandbox, network, story):
    """Just before a commit, so that the newest snapshot's private part never reaches the neighbour."""
    job = KeepingJob(sandbox, network, "--hang-timeout=3", script=[SCRIPTS / "cut_off.py", story, "gloo"])
    nodes = job.start(0), job.start(1)
    known = job.wait_until_kept(0)
    job.start_spare(2)
    (sandbox.folder / "pause").touch()
    for node in nodes:
        node.wait_for_output("paused")
    network.cut(1, "data")
    (sandbox.folder / "go").touch()
    return job, known


def finish_without_host1(job):
    """Returns the outcome of each pair that it was in."""
    assert not any("pair.py" in " ".join(process.cmdline()) for process in job.nodes[2].processes())
    job.finish_with_the_same_bits(0, 2)
    job.nodes[1].finish()
    [incident] = job.host.acted_on
    assert (verdicts(job.host), incident["pair_check"]["bad_nodes"]) == ([("network", [1])], ["host1"])
    assert [rank["node"] for rank in job.host.report["ranks"]] == ["host0", "host2"]
    assert 0 < incident["pair_check"]["took_s"] < incident["lost_s"]
    return [pair["outcome"] for pair in incident["evidence"]["pairs"] if "host1" in pair["nodes"]]


@pytest.mark.long
def test_a_node_whose_link_is_cut_is_swapped_out_and_replicas_stand_in(sandbox, network):
    job, known = cut_off_host1(sandbox, network, "replicas")
    job.wait_for_line("pair check: testing 3 nodes")

    step, how = job.resumed(1)
    assert step >= known and how.startswith(" from memory, rank 1 from replicas;"), job.log
    assert "round 2, host2 and host0: passed" in job.command("incidents").stdout
    assert finish_without_host1(job) == ["failed", "failed"]
    assert "host1 failed with host0 and failed with host2. A spare takes its place" in job.nodes[1].stderr


@pytest.mark.long
def test_a_node_whose_link_is_throttled_is_swapped_out_and_hands_over_its_shards(sandbox, network):
    job, known = cut_off_host1(sandbox, network, "shards")  # Its tensors are too small for a slow link to stop it.
    network.throttle(1, "40mbit")
    job.wait_for_line("attempt 0: network")
    network.heal(1)

    step, how = job.resumed(1)
    assert step >= known and how.startswith(" from memory, rank 1 from host1;"), job.log
    assert finish_without_host1(job) == ["slow", "slow"]
    assert f"of step {step} from host0, host1 in" in job.nodes[2].stderr  # Only shards take the slow link.
