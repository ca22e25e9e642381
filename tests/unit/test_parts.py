"""Small parts whose edge cases real jobs reach too rarely."""

import itertools
import typing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nccl_supervisor.ncclext.observe import errors
from nccl_supervisor.ncclext.runtime import poll_schedule
from nccl_supervisor.ncclext.shared import messages
from nccl_supervisor.proto.text import plain, ranges_text
from nccl_supervisor.proto.v1 import observation_pb2
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.cli.flags.values import Size
from nccl_supervisor.supervisor.core.diagnosis import straggler
from nccl_supervisor.supervisor.server.storage import history

SEEDED = settings(derandomize=True, deadline=None, database=None)


@SEEDED
@given(st.sets(st.integers(0, 200)))
def test_ranges_hold_exactly_their_ranks(ranks):
    packed = messages.rank_ranges(list(ranks))

    assert [rank for each in packed for rank in range(each["start"], each["stop"], each["step"])] == sorted(ranks)


def test_a_mesh_group_is_one_range_and_many_ranks_read_short():
    assert messages.rank_ranges(list(range(3, 16384, 8))) == [{"start": 3, "stop": 16380, "step": 8}]
    assert ranges_text([3, 0, 2]) == "0, 2-3"
    assert ranges_text(range(0, 100, 2)) == "0, 2, 4, 6, 8, 10, 12, 14 and 42 more"


@SEEDED
@given(st.text(st.characters()))
def test_plain_text_is_one_line_without_control_characters(text):
    assert len(f"{plain(text)}.".splitlines()) == 1
    assert "\x1b" not in plain(text).encode().decode()


@pytest.mark.parametrize(
    "name", ["Frame", "Stack", "Group", "Collective", "Call", "Error", "Heartbeat", "Ending", "Look"]
)
def test_a_workers_messages_mirror_the_protocol(name):
    assert set(typing.get_type_hints(getattr(messages, name))) == set(
        getattr(observation_pb2, name).DESCRIPTOR.fields_by_name
    )


def polls(start, count, work_s):
    at = [start]
    for _ in range(count):
        at.append(at[-1] + work_s + poll_schedule.until_next_poll_s(at[-1] + work_s))
    return at[1:]


def test_ranks_that_start_apart_poll_together_ten_times_a_second_with_two_heartbeats():
    early, late = polls(1.8e9, 1000, work_s=0.0001), polls(1.8e9 + 7.777, 100, work_s=0.004)

    assert {round(at, 4) for at in late} <= {round(at, 4) for at in early}
    assert early[-1] - early[0] == pytest.approx(100, abs=0.2)
    assert len({poll_schedule.beat(at) for at in early}) == pytest.approx(200, abs=1)


def test_the_straggler_rule_reckons_with_the_workers_rate_of_polls():
    """A slice takes one report, and agents report once a second."""
    assert round(1 / poll_schedule.POLL_S) == straggler.POLLS_PER_SLICE


@pytest.mark.parametrize("step_s", [0.02, 0.05, 0.1])
def test_polls_do_not_lock_on_to_a_steady_step(step_s):
    in_first_half = [at % step_s < step_s / 2 for at in polls(1.8e9, 1000, work_s=0.001)]

    assert sum(in_first_half) == pytest.approx(500, abs=60)


def chained(*raised, explicit=False):
    for earlier, later in itertools.pairwise(raised):
        later.__context__, later.__cause__ = earlier, earlier if explicit else None
    return raised[-1]


def closed():
    return RuntimeError("[/gloo/gloo/transport/tcp/pair.cc:553] Connection closed by peer")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (ValueError("Connection closed by peer"), ("ValueError", "OWN", False)),
        (RuntimeError("DataLoader timed out after 5 seconds"), ("RuntimeError", "OWN", False)),
        (RuntimeError("ProcessGroupGloo::allreduce: unsupported layout"), ("RuntimeError", "OWN", False)),
        (closed(), ("RuntimeError", "CONNECTION", False)),
        (RuntimeError("[gloo/transport/tcp/unbound_buffer.cc] Timed out waiting"), ("RuntimeError", "TIMEOUT", False)),
        (chained(closed(), KeyError("wrapped"), explicit=True), ("RuntimeError", "CONNECTION", False)),
        (chained(ValueError("first"), closed()), ("ValueError", "OWN", True)),
        (chained(closed(), closed()), ("RuntimeError", "CONNECTION", True)),
    ],
    ids=repr,
)
def test_an_exception_is_the_scripts_own_unless_the_transport_raised_it(error, expected):
    described = errors.describe(error)

    assert (described["type"], described["origin"], described["failed_again"]) == expected


def test_the_history_keeps_the_jobs_that_changed_last(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_JOBS", 3)
    past = history.History(tmp_path)
    for number in [0, 1, 2, 0, 3]:
        past.save(Report(id=f"id-{number}", job=f"job-{number}", started_at=number))

    assert [past.latest(f"job-{number}") is not None for number in range(4)] == [True, False, True, True]
    assert (past.latest().id, past.latest("id-2").job) == ("id-3", "job-2")


@pytest.mark.parametrize("text", ["1.5G", "1.5 GiB", " 1536m ", "1.5gb", "1536Mi", "1610612736B"])
def test_a_size_is_the_same_however_it_is_spelled(text):
    assert Size().convert(text, None, None) == 3 << 29
