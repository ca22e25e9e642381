"""Parts of the agent that real jobs reach only on other machines."""

import os

import pytest

from nccl_supervisor.agent.probes.cpu_contention import CpuContention
from nccl_supervisor.agent.workers import recorder


@pytest.mark.parametrize(("queued", "contended"), [(1, True), (2, True), (3, False)], ids=["worker", "child", "other"])
def test_contention_is_a_worker_or_its_child_waiting_for_a_core(tmp_path, queued, contended):
    (tmp_path / "1/task/1").mkdir(parents=True)
    (tmp_path / "1/task/1/children").write_text("2 ")
    contention, answers = CpuContention(tmp_path), []
    for second in (1, 2):
        for pid in (1, 2, 3):
            (tmp_path / str(pid)).mkdir(exist_ok=True)
            share = 0.5 if pid == queued else 0.1
            (tmp_path / f"{pid}/schedstat").write_text(f"5 {int((100 + share * second) * 1e9)} 7\n")
        answers.append(contention.since_last_call([1], second))

    assert answers == [False, contended]


def test_without_the_kernels_account_contention_is_more_processes_than_cores(tmp_path):
    cores = len(os.sched_getaffinity(0))

    assert [CpuContention(tmp_path).since_last_call(range(count), 1) for count in (cores // 2, cores)] == [False, True]


def test_only_the_newest_dumps_are_kept_and_nothing_else_is_removed(tmp_path):
    (tmp_path / "mine").mkdir()
    dumps = recorder.RecorderDumps(tmp_path, pytest.fail)
    for attempt in range(recorder.MAX_FOLDERS + 2):
        folder = dumps.keep("../job", attempt, {3: "{}"})
        dumps.flush(60)
        os.utime(folder, (attempt, attempt))

    kept = {f"___job-attempt-{attempt}" for attempt in range(2, recorder.MAX_FOLDERS + 2)}
    assert set(os.listdir(tmp_path)) == kept | {"mine"}


def test_a_folder_that_cannot_be_written_costs_only_the_dumps(tmp_path):
    (tmp_path / "file").touch()
    dumps = recorder.RecorderDumps(tmp_path / "file", (warnings := []).append)
    dumps.keep("job", 0, {0: "{}"})
    dumps.flush(60)

    assert "cannot keep the Flight Recorder dumps" in warnings[0]
