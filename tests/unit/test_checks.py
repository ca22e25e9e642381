"""The worker's part of the checks for silent faults."""

import base64
import math
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import nccl_supervisor
from nccl_supervisor.ncclext.backends.arguments import Arguments
from nccl_supervisor.ncclext.backends.gloo import Gloo
from nccl_supervisor.ncclext.checks import digests, schedule
from nccl_supervisor.ncclext.checks.checker import Checker
from nccl_supervisor.ncclext.keep.losses import Losses


def entry(seq, name="all_reduce", sizes=((8,),), dtype="Float", **more):
    facts = {"collective_seq_id": seq, "record_id": seq, "time_created_ns": seq * 10**9, "is_p2p": False}
    tensors = {"input_sizes": list(sizes), "input_dtypes": [dtype] * len(sizes), "output_sizes": list(sizes)}
    return {"profiling_name": f"nccl:{name}", "retired": True, "state": "scheduled", **facts, **tensors, **more}


def seen(*entries, **limits):
    limits = {"after_seq": 0, "until": math.inf, "only_finished": True} | limits
    return digests.by_number([[each] for each in entries], **limits)


def values(*entries):
    [digest] = digests.digests({}, "", seen(*entries), [], [])
    return base64.b64decode(digest["values"])


@pytest.mark.parametrize(
    ("one", "other", "agree"),
    [
        (entry(1, sizes=[(2, 4)]), entry(1), True),
        (entry(1, "all_to_all", [(3,)]), entry(1, "all_to_all_single", [(5,)]), True),
        (entry(1, "gather", [(3,)]), entry(1, "gather", []), True),
        (entry(1, "_all_gather_base"), entry(1, "all_gather"), True),
        (entry(1, sizes=[(0,)], dtype="Long"), entry(1, sizes=[(0,)]), True),
        (entry(1, sizes=[(9,)]), entry(1), False),
        (entry(1, dtype="Int"), entry(1), False),
        (entry(1, "broadcast"), entry(1), False),
    ],
)
def test_a_digest_holds_only_what_all_members_must_agree_on(one, other, agree):
    assert (values(one) == values(other)) == agree


def test_what_is_not_known_or_may_yet_fail_is_left_out():
    recorded = [entry(1), entry(1, "send 0->1", is_p2p=True), entry(2, "coalesced", []), entry(4), entry(5)]

    assert [any(pair) for pair in zip(*[iter(values(*recorded))] * 2, strict=True)] == [True, False, False, True, True]
    assert list(seen(*recorded, after_seq=1, until=4.5)) == [4]
    assert list(seen(entry(1), entry(2, retired=False), entry(3))) == [1]


@pytest.mark.parametrize(("backend", "is_doubted"), [("nccl", True), ("gloo", False)])
def test_a_rank_warns_of_its_graphs_even_when_it_no_longer_has_the_collective(backend, is_doubted):
    groups = SimpleNamespace(graphs=SimpleNamespace(may_be_unseen=lambda: True))
    answer = Checker(None, groups).answer({"id": 3, "collective": {"backend": backend, "group": "0", "seq": 9}})

    assert answer == {"answers": 3, "may_be_misnumbered": is_doubted}


def test_a_snapshot_is_marked_as_clean_only_for_the_collectives_after_its_commit():
    marks = digests.marks(seen(entry(3), entry(4)), [(70, 1.0), (71, 3.5), (72, 9.0)])

    assert [(mark["seq"], mark["snapshot"]) for mark in marks] == [(3, 70), (4, 71), (5, 72)]


def test_operators_are_noted_only_while_they_are_wanted_and_go_to_the_entry_that_their_call_made(monkeypatch):
    for name in (name for name in vars(dist.distributed_c10d) if name.endswith("Options")):
        options = getattr(dist.distributed_c10d, name)
        monkeypatch.setattr(options, "__init__", vars(options)["__init__"])
    arguments, one = Arguments(), torch.ones(1)
    arguments.install(dist.distributed_c10d)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        recorded = Gloo().recorder.entries_to_compare
        dist.barrier()
        arguments.note_frequent(on=True)
        dist.all_reduce(one, dist.ReduceOp.MAX)
        dist.group.WORLD.allreduce([one]).wait()  # As DDP does.
        dist.reduce(one, 0, dist.ReduceOp(dist.ReduceOp.MIN))
        dist.broadcast(one, group_src=0)
        arguments.note_frequent(on=False)
        dist.all_reduce(one)
        arguments.add_to(own := recorded()[-6:], "0", [5])
    finally:
        dist.destroy_process_group()

    noted = seen(*own, only_finished=False)  # Gloo retires an entry a moment after its call has returned.
    assert [each.arguments for each in noted.values()] == ["", "op=MAX", "", "dst=5, op=MIN", "src=5", ""]


def test_reads_become_rarer_with_age_and_cost_and_every_period_divides_the_longer_ones():
    assert [schedule.period_s(age_s, 0.05) for age_s in (0, 6, 30, 48, 1e6)] == [1.5, 3, 12, 24, 24]
    assert schedule.period_s(1e6, 1.0) == 384


def test_a_streak_of_bad_losses_goes_by_those_that_were_given():
    losses = Losses()
    given = [
        math.nan,
        1.0,
        torch.tensor(math.inf),
        torch.tensor([1, math.nan]),
        -math.inf,
        2,
        torch.full([9], 6e4).half(),
    ]
    for number, loss in enumerate(given, 1):
        losses.note(10 * number, loss)

    losses.read(20)
    assert losses.streak == (10, 10, 1)
    losses.read()
    assert losses.streak == (30, 50, 3)


def test_a_loss_that_is_no_number_is_refused_before_the_step_is_counted():
    kept = nccl_supervisor.keep()
    with pytest.raises(TypeError, match="a tensor or a number as its loss, not a dict"):
        kept.commit(loss={"loss": 1.0})

    assert kept.step == 0


def test_a_value_whose_state_takes_a_collective_is_refused():
    class Gathered:
        state_dict, load_state_dict = staticmethod(dist.barrier), print

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(TypeError, match=r"gathered cannot be kept: its state_dict\(\) runs a collective"):
            nccl_supervisor.keep(gathered=Gathered())
    finally:
        dist.destroy_process_group()


def test_one_that_is_read_while_another_thread_runs_a_collective_is_not():
    class Interrupted:
        load_state_dict = print

        def state_dict(self):
            (thread := threading.Thread(target=dist.barrier)).start()
            thread.join()
            return {"weights": torch.ones(2).detach()}

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert nccl_supervisor.keep(value=Interrupted()).step == 0
    finally:
        dist.destroy_process_group()
