"""Ranks of one attempt meet in a store that torchrun keeps, and see no key of an earlier attempt."""

import pytest
import torch.distributed as dist

from nccl_supervisor.ncclext.backends import attempt_store


@pytest.fixture
def arrive():
    kept = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def arrive(rank, restarts):
        return next(attempt_store.with_prefix(lambda: iter([(kept, rank, 2)]), restarts)())[0]

    arrive(0, restarts=0).set("address", "dead")
    assert kept.get("address") == b"dead"
    return arrive


def test_a_restart_hides_the_old_keys(arrive):
    assert not arrive(1, restarts=1).check(["address"])


@pytest.mark.parametrize("behind", [0, 1, 2])
def test_a_node_whose_torchrun_has_counted_fewer_restarts_meets_the_others(arrive, behind):
    arrive(0, restarts=2).set("address", "live")
    store = arrive(1, restarts=behind)

    assert store.check(["address"])
    assert store.get("address") == b"live"
