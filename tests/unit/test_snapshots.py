"""Snapshots and restores within one process, through a real buffer."""

import argparse
import collections
import os
import random
import weakref

import numpy
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torchdata.stateful_dataloader import StatefulDataLoader

import nccl_supervisor
from nccl_supervisor.ncclext.keep import agreement
from nccl_supervisor.ncclext.keep.buffer import Buffer
from nccl_supervisor.ncclext.keep.snapshot import PoisonError, VoidError
from nccl_supervisor.ncclext.keep.state import State
from nccl_supervisor.ncclext.keep.stored import MismatchError
from nccl_supervisor.ncclext.shared import memfd

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
SIZE = 1 << 29


class Memory:
    """Stands for the agent and for our thread."""

    def __init__(self, **values):
        self.state, self.file = State(values), memfd.create()
        weakref.finalize(self, os.close, self.file)
        self.state.guard_optimizers()
        os.ftruncate(self.file, SIZE)
        self.buffer = Buffer.of_file(self.file, SIZE)

    def take(self, meanwhile=lambda: None):
        if torch.cuda.is_initialized():
            self.buffer.pin()
        self.snapshot = self.state.begin_snapshot(self.buffer)
        meanwhile()
        self.snapshot.await_copies()
        self.sealed = {"id": 1, "step": 1, "size": self.snapshot.size()}
        self.sealed["checksum"], self.sealed["parts"] = self.snapshot.finish(self.buffer)
        return self

    def restore(self, **values):
        state = State(values)
        agreement._check_own(self.sealed, self.file, state, state.read_checked()).snapshot.load()


def trained(device="cpu", width=4, steps=1, kind=torch.optim.AdamW):
    model = nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width)).to(device)
    values = {"model": model, "optimizer": kind(model.parameters(), lr=0.1)}
    for _ in range(steps):
        train(**values)
    return values


def train(model, optimizer):
    model(torch.randn(3, model[0].in_features, device=model[0].weight.device)).sin().sum().backward()
    optimizer.step()


def tensors(model, optimizer):
    state = [*model.state_dict().values(), *(each for own in optimizer.state.values() for each in own.values())]
    return [each.clone() for each in state]


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0, check_stride=True)


LEAVES = st.none() | st.booleans() | st.integers(-(2**70), 2**70) | st.floats(allow_nan=False) | st.text() | st.binary()
PLAIN = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(st.text() | st.integers(0, 9), inner)
        | st.frozensets(st.integers(0, 9))
        | st.lists(inner).map(collections.deque)
    ),
    max_leaves=10,
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(PLAIN, PLAIN)
def test_plain_values_come_back_as_they_were(then, now):
    numbers = {"value": now, "stale": 1}
    Memory(numbers={"value": then}).take().restore(numbers=numbers)

    assert numbers == {"value": then}
    assert type(numbers["value"]) is type(then)


def test_less_plain_values_do_too():
    then = {
        "counter": collections.Counter(a=2),
        "lists": collections.defaultdict(list, a=[1]),
        "window": collections.deque([1.5], 3),
        "array": numpy.arange(6, dtype="uint16").reshape(2, 3).T,
        "none": numpy.zeros((0, 2)),
        "scalar": numpy.float32(0.1),
        "sparse": torch.eye(2).to_sparse(),
        "flags": torch.tensor([True, False]),
        "expanded": torch.ones(1).expand(3),
        "dtype": torch.bfloat16,
    }
    Memory(numbers=then).take().restore(numbers=(now := {}))

    assert repr(now) == repr(then)


def test_what_a_script_may_hold_is_restored_in_place():
    losses, best, numbers = [9], torch.zeros(2), collections.Counter(steps=1)
    generators = {"python": random.Random(1), "numpy": numpy.random.default_rng(1)}
    memory = Memory(extra={"losses": [1, 2], "best": torch.ones(2)}, numbers={"steps": 5}, **generators).take()
    expected = [each.random() for each in generators.values()]
    memory.restore(extra={"losses": losses, "best": best}, numbers=numbers, **generators)

    assert (losses, best.tolist(), numbers["steps"]) == ([1, 2], [1, 1], 5)
    assert [each.random() for each in generators.values()] == expected


def test_so_are_its_arrays_and_other_containers():
    def make(number):
        picture = torch.full((1, 2, 2, 2), number).contiguous(memory_format=torch.channels_last)
        return [numpy.full(2, number), collections.deque([number], 3), {number}, picture, ([number],)]

    held = make(0)
    Memory(extra=dict(enumerate(make(1)))).take().restore(extra=dict(enumerate(held)))

    assert repr(held) == repr(make(1))


def test_what_a_fresh_dict_shares_is_not_written_twice():
    then, now = nn.Linear(1, 1), nn.Linear(1, 1)
    best = {"best": {name: each + 1 for name, each in then.state_dict().items()}, "current": then.state_dict()}
    memory = Memory(extra=best | {"a": torch.ones(()), "b": torch.zeros(()), "c": [1], "d": [2]}, model=then).take()
    extra = dict.fromkeys("ab", torch.tensor(5.0)) | {"c": (shared := []), "d": shared}
    memory.restore(extra=(extra := extra | {"best": now.state_dict(), "current": now.state_dict()}), model=now)

    assert_same([now.weight, extra["best"]["weight"]], [then.weight, then.weight + 1])
    assert extra["current"]["weight"].data_ptr() == now.weight.data_ptr()
    assert [extra[key] for key in "abcd"] == [1, 0, [1], [2]]


@pytest.mark.filterwarnings("ignore:.*set_vital")
def test_a_loader_is_neither_started_early_nor_left_behind():
    loader = StatefulDataLoader(range(8), shuffle=True)
    before = torch.get_rng_state()
    Memory(loader=loader).take().restore(loader=loader)
    assert torch.equal(torch.get_rng_state(), before)

    next(iter(loader))
    Memory(loader=loader)
    batches = iter(loader)
    with pytest.raises(TypeError, match="loader cannot be kept: the script holds an iterator"):
        Memory(loader=loader)
    assert len(list(batches)) == 8


def test_a_snapshot_is_the_moment_of_its_commit():
    numbers = {"losses": [1], "total": torch.zeros(())}
    memory = Memory(numbers=numbers).take(lambda: (numbers["losses"].append(2), numbers["total"].add_(1)))
    memory.restore(numbers=numbers)

    assert numbers == {"losses": [1], "total": 0}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("steps_before", [0, 2], ids=["fresh", "from_a_checkpoint"])
def test_the_next_step_does_not_reach_the_snapshot_and_no_object_gets_a_view_of_it(device, steps_before):
    then, now = trained(device, 4500, 0), trained(device, 4500, steps_before)
    memory = Memory(**then)
    train(**then)
    expected = tensors(**then)
    memory.take(lambda: train(**then)).restore(**now)
    memory.buffer.bytes[: memory.sealed["size"]].zero_()

    assert_same(tensors(**now), expected)
    assert bool(memory.snapshot.layout.late) == (device == "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("edited", [lambda weight: weight.detach(), lambda weight: weight.data], ids=["seen", "unseen"])
def test_a_weight_that_changes_under_its_copy_voids_one_snapshot(edited):
    then, now = trained("cuda", steps=0), trained("cuda")
    memory = Memory(**then)
    train(**then)
    with pytest.raises(VoidError):
        memory.take(lambda: edited(then["model"][0].weight).mul_(0.99))
    expected = tensors(**then)
    memory.take(lambda: edited(then["model"][0].weight).mul_(0.99)).restore(**now)

    assert_same(tensors(**now), expected)


@pytest.mark.parametrize("device", DEVICES)
def test_frozen_weights_are_copied_once_unless_they_change(device):
    model, other = (nn.Linear(256, 256, device=device).requires_grad_(False) for _ in range(2))
    memory = Memory(model=model).take()
    (copy := memory.buffer.views(memory.snapshot.layout)[0])[0, 0] = 7
    assert memory.take() and copy[0, 0] == 7

    model.weight.add_(1)
    memory.take().restore(model=other)
    assert_same(other.weight, model.weight)

    model.weight.data.add_(1)
    with pytest.raises(VoidError):
        memory.take()
    memory.take().restore(model=other)
    assert_same(other.weight, model.weight)


def test_float32_moments_of_bfloat16_weights_stay_exact():
    then, now = (torch.optim.SGD([nn.Parameter(torch.ones(3, dtype=torch.bfloat16))]) for _ in range(2))
    then.state[then.param_groups[0]["params"][0]]["moment"] = moment = torch.rand(3)
    Memory(optimizer=then).take().restore(optimizer=now)

    assert_same([each["moment"] for each in now.state.values()], [moment])


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_poison_is_not_kept_but_large_numbers_are(bad, dtype):
    model = nn.Linear(64, 64, dtype=dtype)
    nn.init.constant_(model.weight, torch.finfo(dtype).max)
    memory = Memory(model=model).take()
    model.bias.data[5] = bad

    with pytest.raises(PoisonError, match=r"^model\.bias is not finite$"):
        memory.take()


def test_nor_is_it_in_the_optimizer():
    values = trained()
    next(iter(values["optimizer"].state.values()))["exp_avg_sq"][0, 0] = torch.inf

    with pytest.raises(PoisonError, match=r"optimizer\.state\.0\.exp_avg_sq"):
        Memory(**values).take()


@pytest.mark.parametrize(
    ("edited", "reason"),
    [
        (lambda: {"model": trained(width=5)["model"]}, "AdamW with groups of [4] parameters and is absent"),
        (lambda: trained(kind=torch.optim.SGD), "and is of type SGD"),
        (
            lambda: trained(width=5),
            "a parameter of float32[4, 4] and is an optimizer with a parameter of float32[5, 5]",
        ),
        (lambda: trained() | {"model": trained()["model"].half()}, "model.0.weight was float32[4, 4] and is float16"),
        (lambda: trained() | {"model": trained()["model"][:1]}, "model.1.weight was float32[4] and is absent"),
        (lambda: trained() | {"extra": {}}, "extra was absent and is of type dict"),
    ],
)
def test_an_edited_script_is_told_why_and_nothing_changes(edited, reason):
    memory, now = Memory(**trained()).take(), edited()
    before = {name: each.clone() for name, each in now["model"].state_dict().items()}
    with pytest.raises(MismatchError) as raised:
        memory.restore(**now)

    assert reason in str(raised.value)
    assert_same(dict(now["model"].state_dict()), before)


def test_so_is_another_command(monkeypatch):
    memory = Memory().take()
    monkeypatch.setattr("sys.argv", ["finetune.py"])

    with pytest.raises(MismatchError, match="kept by another command"):
        memory.restore()


def test_one_flipped_bit_is_noticed():
    memory = Memory(**trained()).take()
    memory.buffer.bytes[9] ^= 1

    with pytest.raises(MismatchError, match="checksum"):
        memory.restore(**trained())


class Failing:
    def state_dict(self):
        raise RuntimeError("consolidate first")

    def load_state_dict(self, state):
        pass


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (3, "thing cannot be kept: a value of type int cannot be restored in place"),
        ({"a": [1, argparse.Namespace()]}, "thing.a.1 cannot be kept: torch.load(weights_only=True) does not take"),
        ({"inner": nn.ReLU(), "a": 1}, "thing.inner cannot be kept: pass this ReLU to keep() under a name of its own"),
        ({range(1): 1}, "thing cannot be kept: one of its keys is of type range"),
        (torch.utils.data.DataLoader([1]), "Use torchdata's StatefulDataLoader"),
        (nn.Linear(1, 1, device="meta"), "thing.weight cannot be kept: it is on the meta device"),
        (Failing(), "thing cannot be kept: its state_dict() raises RuntimeError('consolidate first')"),
    ],
)
def test_a_value_that_cannot_be_kept_is_named_even_without_an_agent(value, message):
    with pytest.raises(TypeError) as raised:
        nccl_supervisor.keep(thing=value)

    assert message in str(raised.value)


def test_without_an_agent_it_counts():
    kept = nccl_supervisor.keep(scaler=None)
    kept.step = numpy.int64(41)
    kept.commit()

    assert (kept.restored, kept.step) == (False, 42)
    for wrong in (-1, 1.5, None):
        with pytest.raises(ValueError, match="whole number"):
            kept.step = wrong
