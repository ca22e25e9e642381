"""What the adapters make of the recorders' entries and counters, with no torch."""

import os
import subprocess
import sys
import threading
import types
from unittest import mock

import pytest

from nccl_supervisor.ncclext.backends import cuda, entries, gpu_marks, unknown
from nccl_supervisor.ncclext.backends.base import GroupInfo, GroupState
from nccl_supervisor.ncclext.backends.new_nccl import NewNccl
from nccl_supervisor.ncclext.backends.old_nccl import OldNccl
from nccl_supervisor.ncclext.observe import groups, links
from nccl_supervisor.ncclext.shared import frames, settings
from support.sandbox import REPOSITORY, python_path, wait_for


def entry(name, seq, p2p_seq=0, *, retired, sizes=([4],), library="nccl", **more):
    return {
        "profiling_name": f"{library}:{name}",
        "process_group": ["1", ""],
        "pg_id": 0,
        "collective_seq_id": seq,
        "p2p_seq_id": p2p_seq,
        "op_id": seq + p2p_seq,
        "is_p2p": name.startswith(("send", "recv")),
        "retired": retired,
        "state": "completed" if retired else "scheduled",
        "time_created_ns": 0,
        **{f"{side}_sizes": list(sizes) for side in ("input", "output")},
        **{f"{side}_dtypes": ["Float"] * len(sizes) for side in ("input", "output")},
        **more,
    }


def collectives(backend, recorded):
    units = backend.units(None, recorded)
    return [entries.collective(unit, [4, 5, 6], backend="nccl", state=backend.progress(None, unit)) for unit in units]


def watching(backend, *sequence_numbers):
    infos = [GroupInfo(backend, str(name), "", [0, 1], None, name) for name in range(len(sequence_numbers))]
    states = [GroupState(info, number, 600, "") for info, number in zip(infos, sequence_numbers, strict=True)]
    return groups.Groups(types.SimpleNamespace(groups=lambda: states, failure="", own_numbering=False))


def test_a_collective_counts_once_nccl_has_connected():
    backend, recorded = OldNccl(), {}
    backend.recorder.counters = lambda: recorded
    watched, counts = watching(backend, 1), []
    for _ in range(2):
        watched.poll()
        counts.append((watched.count, watched.blind_spots.found))
        recorded = {"0": {}}

    assert counts == [(0, []), (1, [])]


def test_one_group_without_entries_is_found_among_those_that_have_them():
    backend, reads = NewNccl(), []
    backend.recorder.counters = lambda: {"0": {}}
    backend.recorder.entries = lambda: reads.append(1) or [entry("all_reduce", 9, retired=True)]
    watched = watching(backend, 9, 9, 0)
    for _ in range(3):
        watched.poll()

    assert [(spot["cause"], spot["groups"]) for spot in watched.blind_spots.found] == [("RECORDER_EMPTY", ["0"])]
    assert len(reads) == 1


@pytest.mark.parametrize("retired", [True, False])
def test_a_batch_is_one_collective_with_the_state_of_its_last_entry(retired):
    recorded = [
        entry("broadcast", 1, 0, retired=False),
        entry("send 0->1", 1, 1, retired=False),
        entry("recv 0<-2", 1, 1, retired=False),
        entry("coalesced", 1, 1, retired=retired, sizes=()),
    ]
    first, batch = collectives(OldNccl(), recorded)

    assert (first["op"], first["state"]) == ("broadcast", "RUNNING")
    assert (batch["op"], batch["sends_to"], batch["receives_from"]) == ("batch_isend_irecv", [5], [6])
    assert batch["state"] == ("FINISHED" if retired else "RUNNING")


def test_on_the_new_backend_a_batch_is_what_the_gpu_reaches_together():
    backend = NewNccl()
    backend._marks.unreached = lambda _: {4, 5}
    names = ["send 0->1", "recv 0<-2", "recv 0<-1"]
    recorded = [entry(name, 1, number, retired=False, library="nccl2") for number, name in enumerate(names, 1)]
    recorded.append(entry("all_reduce", 2, 3, retired=False, library="nccl2"))

    found = [
        (each["op"], each["sends_to"], each["receives_from"], each["state"]) for each in collectives(backend, recorded)
    ]
    assert found == [
        ("batch_isend_irecv", [5], [6], "RUNNING"),
        ("recv", [], [5], "QUEUED"),
        ("all_reduce", [], [], "QUEUED"),
    ]


def test_a_call_that_raised_and_a_split_do_not_look_stuck():
    recorded = [
        entry("all_gather", 1, retired=False, library="nccl2"),
        entry("all_reduce", 2, retired=True, library="nccl2"),
        entry("split", 3, retired=False, library="nccl2"),
    ]

    assert [each["state"] for each in collectives(NewNccl(), recorded)] == ["FINISHED", "FINISHED"]


@pytest.mark.parametrize(("outputs", "op"), [([[4], [4]], "all_gather"), ([[4], [2]], "uneven_all_gather")])
def test_an_uneven_all_gather_is_not_compared_by_size(outputs, op):
    assert collectives(NewNccl(), [entry("all_gather", 1, retired=False, output_sizes=outputs)])[0]["op"] == op


def test_torchcomms_does_not_pass_for_the_backend_whose_name_it_takes():
    native = type("_BackendWrapper", (), {"__module__": "torchcomms._comms", "name": lambda _: "nccl"})()

    assert not any(backend.serves(native) for backend in (OldNccl(), NewNccl()))
    assert unknown.kind_of(native, "nccl") == "nccl of torchcomms"


@pytest.mark.parametrize(
    ("variables", "retry_s"),
    [
        ({}, 137.4),
        ({"NCCL_IB_TIMEOUT": "22"}, 549.8),
        ({"NCCL_IB_TIMEOUT": " 18\r", "NCCL_IB_RETRY_CNT": "3"}, 17.2),
        ({"NCCL_IB_TIMEOUT": "soon"}, 137.4),
        ({"NCCL_IB_TIMEOUT": "0"}, 1e9),
        ({"NCCL_IB_DISABLE": "1"}, 0),
    ],
)
def test_infinibands_retries_count_where_there_is_an_adapter(monkeypatch, tmp_path, variables, retry_s):
    monkeypatch.setattr(links, "_VERBS_DEVICES", str(tmp_path / "infiniband"))
    monkeypatch.delenv("NCCL_IB_DISABLE", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)

    assert links.describe()["retry_s"] == 0
    (tmp_path / "infiniband").mkdir()
    assert links.describe()["retry_s"] == pytest.approx(retry_s, abs=0.1)


def test_ras_is_not_asked_if_it_is_off(monkeypatch):
    monkeypatch.setenv("NCCL_RAS_ADDR", "127.0.0.1:5")
    assert settings.ras_address() == "127.0.0.1:5"
    monkeypatch.setenv("NCCL_RAS_ENABLE", "0")
    assert settings.ras_address() == ""


@pytest.mark.parametrize(("contexts", "lent"), [([False, False, True], [2]), ([False, False], []), (None, [])])
def test_our_thread_borrows_the_context_of_the_ranks_own_gpu(monkeypatch, contexts, lent):
    driver = mock.Mock(
        **{"cuThreadExchangeStreamCaptureMode.return_value": 0, "cuDevicePrimaryCtxRetain.return_value": 0}
    )
    monkeypatch.setattr(cuda, "_driver", lambda: driver)
    monkeypatch.setattr(cuda, "primary_contexts", lambda: contexts)
    cuda.prepare_to_query_events()

    assert [call.args[1] for call in driver.cuDevicePrimaryCtxRetain.call_args_list] == lent
    assert driver.cuCtxSetCurrent.call_count == len(lent)


def test_torch_is_known_outside_site_packages():
    stack = [
        ("/src/pytorch/torch/distributed/distributed_c10d.py", 1, "barrier"),
        ("/home/me/torch/train.py", 2, "main"),
    ]

    assert frames.users_place(stack) == stack[1]


class Group:
    """Stands for torch's, and notes on which thread it was given a hook."""

    def __init__(self, error=None):
        self.hooked_by, self._error = None, error

    def register_pre_hook(self, hook_id, hook):
        self.hooked_by = threading.current_thread()
        if self._error:
            raise self._error


def add_hook_from_another_thread(group):
    hooks = gpu_marks._Hooks()
    hooks.due[group] = print
    thread = threading.Thread(target=hooks.add_soon)
    thread.start()
    thread.join()
    wait_for(lambda: group.hooked_by, "the hook")


# Python runs pending calls on the main thread, and pytest-xdist may run tests on another.
def on_the_main_thread(code):
    prelude = f"import runpy; globals().update(runpy.run_path({__file__!r}))"
    env = os.environ | {"PYTHONPATH": python_path(REPOSITORY / "tests")}
    return subprocess.run([sys.executable, "-c", f"{prelude}; {code}"], env=env, capture_output=True, text=True)


def test_the_main_thread_adds_the_hook():
    ran = on_the_main_thread("add_hook_from_another_thread(group := Group()); print(group.hooked_by.name)")

    assert ran.stdout == "MainThread\n", ran.stderr


def test_a_signal_handlers_exception_gets_through_to_the_script():
    assert on_the_main_thread("add_hook_from_another_thread(Group(SystemExit(7)))").returncode == 7
