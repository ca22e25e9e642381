"""What we promise PyTorch users: one thread, no memory, identifiable collectives, a graceful end, a safe abort."""

import json
import subprocess
import sys

import pytest

from nccl_supervisor.agent.launched.environment import BOOT_FOLDER
from support.sandbox import BACKENDS, DEADLINE_S, NEVER, SCRIPTS, TORCH_VERSION, TORCHRUN, python_path


def play(sandbox, story, backend, *flags, **options):
    return sandbox.start("--nproc-per-node=2", *flags, SCRIPTS / "promises.py", story, backend, **options)


def json_lines(text):
    return [json.loads(line) for line in text.splitlines() if line.startswith("{")]


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_thread_and_no_hooks_however_many_groups(sandbox, backend):
    job = play(sandbox, "many_groups", backend)
    job.wait_for_output("ready", 2)
    assert [len(rank["groups"]) for rank in sandbox.json("collectives")[0]["ranks"]] == [4, 4]
    (sandbox.folder / "finish").touch()

    assert json_lines(job.finish().stdout) == [{"threads": 2, "hooks": False}] * 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_no_tensor_and_no_group_is_kept_alive(sandbox, backend):
    job = play(sandbox, "holds_nothing", backend).finish()

    assert job.stdout.count("alive: [False, False]") == 2, job.log


@pytest.mark.parametrize("backend", BACKENDS)
def test_our_polls_keep_no_frame_and_so_no_local(sandbox, backend):
    freed = json_lines(play(sandbox, "frees_locals_in_time", backend).finish().stdout)

    # Of 30 polls, a rare one may lose the CPU in the microseconds for which it needs the frame.
    assert [(each["by_main"] > 100, each["by_others"] < 4) for each in freed] == [(True, True)] * 2, freed


@pytest.mark.gpu
def test_peak_memory_under_fsdp_is_the_same_to_the_byte(sandbox):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*torchrun, SCRIPTS / "promises.py", "fsdp_memory", "nccl"]
    alone = subprocess.run(command, env=sandbox.env, capture_output=True, text=True, timeout=DEADLINE_S)
    assert alone.returncode == 0, alone.stderr
    supervised = play(sandbox, "fsdp_memory", "nccl").finish()

    ours, theirs = (sorted(json_lines(text), key=lambda row: row["rank"]) for text in (supervised.stdout, alone.stdout))
    assert ours == theirs
    assert len(ours) == 2
    assert all(row["collectives"] > 0 and row["plain"] > 0 for row in ours)


@pytest.mark.parametrize("backend", BACKENDS)
def test_every_collective_is_identifiable(sandbox, backend):
    job = play(sandbox, "identifiable", backend, env={"TORCH_NCCL_ENABLE_TIMING": "1"})
    job.wait_for_output("ready", 2)

    def gathered():
        [seen] = sandbox.json("collectives")
        rank = seen["ranks"][1]
        found = [each for each in rank["collectives"] if each["op"] == "all_gather" and each["state"] == "finished"]
        return found and (backend == "gloo" or found[0]["duration_ms"]) and (rank, found[0])

    rank, collective = job.wait_for(gathered, "the all_gather to be recorded as finished")
    assert (collective["backend"], collective["group"], collective["members"]) == (backend, "1", [0, 1])
    assert (collective["seq"], collective["inputs"]) == (1, [{"sizes": [2, 3], "dtype": "Long"}])
    as_one, as_a_list = [{"sizes": [2, 2, 3], "dtype": "Long"}], [{"sizes": [2, 3], "dtype": "Long"}] * 2
    assert collective["outputs"] in (as_one, as_a_list)  # By the version of torch.
    assert (collective["duration_ms"] is None) == (backend == "gloo")
    groups = {group["name"]: group for group in rank["groups"]}
    assert (groups["0"]["creation"], groups["0"]["issued"], groups["1"]["description"]) == (2, 4, "tensor_parallel")
    assert groups["0"]["created_at"] >= job.report["started_at"]
    table = sandbox.command("collectives").stdout
    assert "tensor_parallel" in table
    assert "all_gather  Long[2, 3]" in table
    (sandbox.folder / "finish").touch()
    job.finish()


def test_a_short_jobs_last_words_hold_its_collectives(sandbox):
    """Nobody has looked at it before its destroy."""
    job = play(sandbox, "fails_after_the_destroy", "gloo").finish(1)

    assert job.acted_on[0]["evidence"]["ranks"][0]["look"]["collectives"][-1]["seq"] == 3


def test_a_job_that_no_poll_saw_has_trained_all_the_same(sandbox):
    [attempt] = play(sandbox, "ends_between_two_polls", "gloo").finish().report["attempts"]

    assert attempt["training_at"] is not None


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_script_that_never_destroys_gets_one_warning(sandbox, backend):
    job = play(sandbox, "never_destroys", backend).finish()

    assert job.stderr.count("supervisor: ranks 0-1 ended without destroy_process_group") == 1
    assert job.report["incidents"] == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hosted_group_is_flushed_and_destroyed(sandbox, backend):
    job = play(sandbox, "hosted", backend).finish()

    assert job.stdout.count("initialised: False, total: 2.0") == 2, job.log
    assert "without destroy_process_group" not in job.stderr


def test_a_hosted_group_does_not_wait_for_calls_that_never_retire(sandbox):
    assert play(sandbox, "hosted_with_calls_that_never_retire", "gloo").finish().stdout.count("is done") == 2


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hosted_group_reports_an_exception_and_does_not_hang(sandbox, backend):
    job = play(sandbox, "hosted_and_raises", backend, f"--hang-timeout={NEVER}").finish(1)

    assert [(incident["kind"], incident["ranks"]) for incident in job.acted_on] == [("crash", [1])]
    assert job.acted_on[0]["evidence"]["ranks"][0]["look"]["collectives"][-1]["op"] == "all_reduce"


def test_our_thread_is_joined_before_the_interpreter_ends(sandbox):
    script = sandbox.script(
        "import os\n"
        "from nccl_supervisor.ncclext.runtime.current import monitor\n"
        "class Last:\n"
        "    def __del__(self, write=os.write, running=monitor._running):\n"
        "        write(1, b'running' if running.locked() else b'joined')\n"
        "last = Last()\n"
    )

    assert sandbox.run(script).stdout == "joined"


def test_a_missing_private_function_costs_one_warning(sandbox):
    job = play(sandbox, "torch_lacks_a_function", "gloo", "--hang-timeout=1").finish()

    assert job.stderr.count("supervisor: not watching the default group: a private call fails") == 1, job.log
    assert "_dump_fr_trace_json" in job.stderr
    assert job.acted_on == []


def test_training_goes_on_if_our_thread_fails(sandbox):
    job = play(sandbox, "our_thread_fails", "gloo", "--hang-timeout=1").finish()

    assert job.stderr.count("stopped watching after an error of our own; training goes on") == 1, job.log
    assert job.stdout.count("is done") == 2


@pytest.mark.gpu
@pytest.mark.parametrize("story", ["supervised", "abort_never_returns"])
def test_after_a_fenced_abort_no_user_code_sees_the_tensor(sandbox, story):
    flags = ["--nproc-per-node=2", "--hang-timeout=3"]
    job = sandbox.run(*flags, SCRIPTS / "fenced.py", story, "nccl", status=1)

    assert job.acted_on[0]["aborted"] == 2, job.log
    assert list(sandbox.folder.glob("leak.*")) == []
    assert (sandbox.folder / "checkpoint.pt").read_bytes() == (sandbox.folder / "checkpoint.copy").read_bytes()


@pytest.mark.gpu
@pytest.mark.skipif(TORCH_VERSION < (2, 15), reason="the old backend's watchdog takes a minute, and offers no hook")
@pytest.mark.parametrize("watched", [True, False], ids=["watched", "unwatched"])
def test_pytorchs_own_abort_reaches_no_user_code_even_with_no_agent(sandbox, watched):
    env = {"NCCL_SUPERVISOR_SOCKET": "absent.sock", "PYTHONPATH": python_path(BOOT_FOLDER)} if watched else {}
    command = [*TORCHRUN, "--standalone", "--nproc-per-node=2", SCRIPTS / "fenced.py", "watchdog_aborts", "nccl"]
    job = sandbox.spawn(*command, env=env).finish(1)

    assert "timed out" in job.stderr, job.log
    assert bool(list(sandbox.folder.glob("leak.*"))) != watched, job.log


@pytest.mark.gpu
def test_our_thread_creates_no_cuda_context(sandbox):
    """It would be on GPU 0, and take memory there for every rank of the node."""
    job = play(sandbox, "contexts", "nccl").finish()

    assert json_lines(job.stdout) == [{"made_before_the_script_has_one": False, "made_by_a_read": False}], job.log


@pytest.mark.gpu
def test_without_the_fence_all_of_that_code_does(sandbox):
    flags = ["--nproc-per-node=2", f"--hang-timeout={NEVER}"]
    sandbox.run(*flags, SCRIPTS / "fenced.py", "aborts_by_itself", "nccl", status=1)

    leaks = {path.suffix for path in sandbox.folder.glob("leak.*")}
    assert leaks >= {".next_line", ".finally", ".handler", ".atexit"}
