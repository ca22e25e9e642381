"""The worker's part of the checks for silent faults."""

import base64
import math
import threading

import pytest
import torch
import torch.distributed as dist

import nccl_supervisor
from nccl_supervisor.ncclext.checks import digests, schedule
from nccl_supervisor.ncclext.checks.arguments import Call, matched
from nccl_supervisor.ncclext.keep.losses import Losses


def entry(seq, name="all_reduce", sizes=((8,),), dtype="Float", **more):
    facts = {"collective_seq_id": seq, "record_id": seq, "time_created_ns": seq * 10**9, "is_p2p": False}
    tensors = {"input_sizes": list(sizes), "input_dtypes": [dtype] * len(sizes), "output_sizes": list(sizes)}
    return {"profiling_name": f"nccl:{name}", "retired": True, "state": "scheduled", **facts, **tensors, **more}


def seen(*entries, **limits):
    limits = {"after_seq": 0, "until": math.inf, "only_finished": True} | limits
    return digests.by_number([[each] for each in entries], [""] * len(entries), **limits)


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


def test_a_snapshot_is_marked_as_clean_only_for_the_collectives_after_its_commit():
    marks = digests.marks(seen(entry(3), entry(4)), [(70, 1.0), (71, 3.5), (72, 9.0)])

    assert [(mark["seq"], mark["snapshot"]) for mark in marks] == [(3, 70), (4, 71), (5, 72)]


def test_arguments_go_to_the_entry_that_their_call_made_and_to_no_other():
    def call(second, op, operator=None, *root):
        return Call(int(second * 1e9), "0", op, operator, *(root or ("", None, None)))

    calls = [
        call(5.5, "all_reduce", dist.ReduceOp.MIN),  # Its entry may have left the recorder.
        call(6.5, "all_reduce", dist.ReduceOp.MAX),
        call(8.5, "broadcast", None, "src", None, 1),
        call(9.5, "broadcast", None, "src", None, None),
        call(10.5, "reduce_scatter", dist.ReduceOp.SUM),  # Gloo runs that as an all_reduce.
    ]
    recorded = [entry(6), entry(7), entry(8), entry(9, "broadcast"), entry(10, "broadcast"), entry(11)]

    assert list(matched(calls, recorded, [4, 6])) == ["", "op=MAX", "", "src=6", "", ""]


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
