"""Healthy jobs that look stuck, with real workers. None may be touched."""

import signal
import socket
import subprocess
import sys
import threading

import psutil
import pytest

from support.sandbox import BACKENDS, NEVER, SCRIPTS

STORIES = {
    "tokenises_in_a_pool": 2,
    "compiles_in_short_lived_children": 2,
    "evaluates": 2,
    "saves_to_a_slow_disk": 2,
    "writes_slowly": 2,
    "awaits_a_reply": 2,
    "polls_for_what_a_peer_makes": 3,
    "holds_the_gil": 2,
    "expects_a_pause": 2,
    "all_sleep": 2,
    "finish_apart": 2,
    "finish_apart_before_destroy": 2,
    "uploads_at_exit": 2,
    "collectives_that_differ_by_right": 3,
    "exchanges_beside_a_late_rank": 3,
    "leaves_a_send_unattended": 2,
    "fills_the_recorder_from_a_subgroup": 2,
    "works_after_a_refused_call": 2,
    "uses_a_group_for_monitored_barriers_alone": 2,
    "subgroup_works_on": 3,
    "pipeline": 3,
    "async_in_crossed_order": 2,
    "async_checkpoint": 2,
    "second_init": 2,
    "own_numbering": 2,
    "uploads_in_a_thread_pool": 2,
    "trains_in_a_thread": 2,
    "joins_every_thread": 2,
    "catches_what_left_its_group": 2,
}


def play(sandbox, story, backend, world=2, **options):
    flags = [f"--nproc-per-node={world}", "--hang-timeout=2", "--max-restarts=1"]
    return sandbox.start(*flags, SCRIPTS / "healthy.py", story, backend, **options)


def assert_left_alone(job, world=2):
    job.finish(0)
    assert (job.acted_on, job.report["attempt"]) == ([], 0), job.log
    assert job.stdout.count("is done") == world, job.log


def longest_wait_s(sandbox):
    """By the workers' own account, so that no test has to sleep."""
    waits = [wait for job in sandbox.json("status") for wait in job["waits"]]
    return max((float(wait.split(" waited ")[1].split()[0]) for wait in waits if " waited " in wait), default=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("story", STORIES)
def test_it_is_left_alone(sandbox, story, backend):
    assert_left_alone(job := play(sandbox, story, backend, STORIES[story]), STORIES[story])
    assert ("not watching" in job.stderr) == (story == "own_numbering"), job.log


@pytest.mark.parametrize(
    ("story", "world"),
    [
        ("sends_from_a_thread", 2),
        ("receives_beside_an_async_collective", 3),
        ("waits_for_a_future_beside_a_receive", 2),
        ("alone_makes_a_refused_call", 2),
    ],
)
def test_what_gloos_recorder_gets_wrong_proves_nothing(sandbox, story, world):
    assert_left_alone(play(sandbox, story, "gloo", world), world)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "story", ["gathers_uneven_tensors", "splits_after_a_late_rank", "calls_collectives_from_compiled_code"]
)
def test_what_only_nccl_does_is_left_alone(sandbox, story):
    assert_left_alone(play(sandbox, story, "nccl", 3), 3)


def test_a_rank_whose_output_nobody_reads_is_reported_and_goes_on(sandbox):
    job = play(sandbox, "prints_much", "gloo", stdout=subprocess.PIPE)
    job.wait_for(
        lambda: "rank 0 is blocked writing its output, since nothing reads its stdout" in job.stderr, "the report"
    )

    assert job.process.communicate()[0].count(b"is done") == 2
    assert [(each["kind"], each["ranks"], each["action"]) for each in job.finish().acted_on] == [("hang", [0], "none")]


def test_so_is_one_whose_limit_outlasts_the_groups(sandbox):
    job = play(sandbox, "awaits_a_future_with_a_long_limit", "gloo")
    job.wait_for(lambda: "rank 0 is idle, in a wait with a limit of 3600 s" in job.stderr, "the report")
    (sandbox.folder / "ready").touch()

    assert [(each["kind"], each["ranks"], each["action"]) for each in job.finish().acted_on] == [("hang", [0], "none")]


def test_a_script_whose_framework_has_the_group_is_not_told_to_destroy_it(sandbox):
    sandbox.script(
        "import torch.distributed as dist\ndef fit(): dist.init_process_group('gloo'); dist.barrier()", "lightning.py"
    )
    job = sandbox.run(sandbox.script("import lightning\nlightning.fit()"))

    assert "destroy_process_group" not in job.stderr


def test_a_wrappers_later_steps_are_not_timed_and_its_status_counts(sandbox):
    wrapper = f"{sys.executable} {SCRIPTS / 'healthy.py'} joins_every_thread gloo; sleep 4.5; echo published; exit 3"
    job = sandbox.run("--hang-timeout=1", "--no-python", "sh", "-c", wrapper, status=1)

    assert "published" in job.stdout
    assert [incident["summary"].split(" exited ")[1] for incident in job.acted_on] == ["with status 3"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_upload_to_a_slow_server(sandbox, backend):
    def receive():
        with server.accept()[0] as client:
            while client.recv(4096):
                pass

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=receive, daemon=True).start()
        env = {"SERVER_PORT": str(server.getsockname()[1])}
        assert_left_alone(play(sandbox, "sends_to_a_slow_server", backend, env=env))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_debugger(sandbox, backend):
    job = play(sandbox, "in_a_debugger", backend, stdin=subprocess.PIPE)
    job.wait_for_output("(Pdb)")

    def waited_past_the_timeout():
        [seen] = sandbox.json("status")
        assert seen["incidents"] == []
        return seen if "no timeout is running" in "".join(seen["waits"]) and longest_wait_s(sandbox) > 4 else None

    seen = job.wait_for(waited_past_the_timeout, "rank 1 to wait for long")
    assert [rank["state"] for rank in seen["ranks"]] == ["paused", "waiting"]
    job.process.communicate(b"continue\n")
    assert_left_alone(job)
    assert job.report["attempts"][0]["stood_s"] > 3


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("with_launcher", [True, False], ids=["with_launcher", "workers_only"])
def test_the_whole_job_suspended_and_resumed(sandbox, backend, with_launcher):
    job = play(sandbox, "works_until_told", backend)
    job.wait_for(lambda: "working" in job.stdout and longest_wait_s(sandbox) > 2, "a wait longer than the timeout")
    workers = [psutil.Process(rank["pid"]) for rank in job.report["ranks"]]
    suspended = job.processes() if with_launcher else workers

    for process in suspended:
        process.send_signal(signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):  # Longer than the timeout, and than gRPC's keepalives.
        job.process.wait(6)
    for process in reversed(suspended):
        process.send_signal(signal.SIGCONT)

    job.wait_for(lambda: longest_wait_s(sandbox) > 3, "the wait to go on")
    (sandbox.folder / "finish").touch()
    assert_left_alone(job)


@pytest.mark.gpu
def test_cuda_graph_capture_and_replay(sandbox):
    job = play(sandbox, "cuda_graph", "nccl")
    job.wait_for_output("capturing", 2)
    [seen] = sandbox.json("collectives")
    assert all(rank["collectives"] and not rank["stale"] for rank in seen["ranks"])
    (sandbox.folder / "captured").touch()
    assert_left_alone(job)


def test_a_pause_that_runs_out_is_timed_again(sandbox):
    script = sandbox.script(
        "import threading, nccl_supervisor, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "if dist.get_rank() == 1:\n"
        "    with nccl_supervisor.expect_pause(5):\n"
        "        threading.Event().wait()\n"
        "dist.barrier()\n"
    )
    job = sandbox.run("--nproc-per-node=2", "--hang-timeout=1", f"--busy-timeout={NEVER}", script, status=1)

    [incident] = job.acted_on
    assert (incident["kind"], incident["ranks"]) == ("hang", [1])
    assert incident["evidence"]["ranks"][0]["look"]["parked_s"] > 4


@pytest.mark.long
def test_ranks_that_all_wait_in_the_store_get_the_limit_that_they_gave(sandbox):
    script = sandbox.script(
        "import contextlib, datetime, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "store = dist.distributed_c10d._get_default_store()\n"
        "dist.barrier()\n"
        "with contextlib.suppress(RuntimeError):\n"
        "    store.wait(['data'], datetime.timedelta(seconds=9))\n"
        "dist.destroy_process_group()\n"
    )

    assert sandbox.run("--busy-timeout=4", "--nproc-per-node=2", script).acted_on == []
