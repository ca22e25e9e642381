"""When kept state is not restored or not kept, training goes on and the user is told why."""

import re
import signal
from urllib.request import Request, urlopen

import pytest

from support.keeping import IDLE, break_once_kept, first_steps, live_report, wait_until_kept
from support.ports import reserved_port
from support.sandbox import BACKENDS, SCRIPTS, TORCHRUN

COUNTING = SCRIPTS / "counting.py"
CHECKPOINT_STEP = 3
TOKEN = "a-token-for-this-test"


def start(sandbox, *flags, ranks=2, backend="gloo"):
    return sandbox.start(f"--nproc-per-node={ranks}", "--max-restarts=3", *IDLE, *flags, COUNTING, "-", backend)


def touch(sandbox, *names):
    for name in names:
        (sandbox.folder / name).touch()


def finish(sandbox, job):
    touch(sandbox, "finish")
    assert "right: False" not in job.finish().stdout, job.log
    return job


def wait_for_log(job, text):
    job.wait_for(lambda: text in job.stderr, repr(text))


def test_it_shows_and_an_operator_can_drop_it(sandbox):
    address = f"127.0.0.1:{reserved_port()}"
    sandbox.env["NCCL_SUPERVISOR_TOKEN"] = TOKEN
    job = start(sandbox, f"--http={address}", ranks=1)
    wait_until_kept(sandbox, job, past=30)
    status = sandbox.command("status").stdout
    with urlopen(Request(f"http://{address}/metrics", headers={"Authorization": f"Bearer {TOKEN}"})) as answer:
        metrics = dict(re.findall(r"^nccl_supervisor_(\w+)\{job_name=[^,\n]*\} (.*)$", answer.read().decode(), re.M))
    assert re.search(r"step \d+, [\d.]+ a second; step \d+ is kept, at a cost of .*KiB", status), status
    assert float(metrics["steps_per_second"]) > 0 and float(metrics["keeping_bytes"]) > 2 * 4000

    for attempt, flags in enumerate([[], ["--from-disk"]], 1):
        assert sandbox.command("restart", *flags).returncode == 0
        wait_until_kept(sandbox, job, attempt, past=CHECKPOINT_STEP)
        wait_for_log(job, f"attempt {attempt} resumed")

    first, after_restart, after_from_disk = first_steps(finish(sandbox, job))
    assert first == after_from_disk == CHECKPOINT_STEP and after_restart > 30
    assert "attempt 2 resumed at step 3, not from memory, since an operator asked for --from-disk" in job.stderr


def test_if_one_rank_cannot_restore_none_does(sandbox):
    job = start(sandbox)
    wait_until_kept(sandbox, job, past=20)
    sandbox.script("999", "size-1")
    touch(sandbox, "kill-0")
    wait_until_kept(sandbox, job, 1)

    [incident] = finish(sandbox, job).acted_on
    assert first_steps(job, 0) == first_steps(job, 1) == [CHECKPOINT_STEP] * 2
    assert "not from memory, since on rank 1, weights was float32[1000] and is float32[999]" in incident["outcome"]
    resumption = incident["resumption"]
    assert int(resumption["lost_steps"]) > 17 and incident["lost_s"] > resumption["repeated_s"] > 17 * 0.02


def test_poison_is_not_kept_and_state_may_grow(sandbox):
    job = start(sandbox, ranks=1)
    touch(sandbox, "grow-0")
    wait_until_kept(sandbox, job)
    touch(sandbox, "poison-0")
    wait_for_log(job, "not keeping new steps: on rank 0, weights is not finite. Training goes on.")
    assert "not keeping new steps: on rank 0, weights is not finite" in sandbox.command("status").stdout
    touch(sandbox, "kill-0")
    job.wait_for_output("restored: True, right: True")

    assert "ends with ['grown']" in finish(sandbox, job).stdout
    assert job.stderr.count("not keeping") == 1


@pytest.mark.long
def test_state_that_outgrows_its_buffers_is_still_kept(sandbox):
    job = start(sandbox, ranks=1)
    wait_until_kept(sandbox, job)
    touch(sandbox, "grow-0")
    job.wait_for(lambda: int(live_report(sandbox)["keeping"]["bytes"]) > 8 << 20, "larger buffers")
    break_once_kept(sandbox, job, ["kill-0"], past=int(live_report(sandbox)["keeping"]["step"]))

    assert "ends with ['grown']" in finish(sandbox, job).stdout


@pytest.mark.long
def test_a_script_with_few_resumable_steps_resumes_from_one(sandbox):
    sandbox.script("16", "resumable-every")
    job = start(sandbox)
    [known] = break_once_kept(sandbox, job, ["kill-0"], past=100)

    resumed_at = first_steps(finish(sandbox, job))[1]
    assert resumed_at >= known and resumed_at % 16 == 0


@pytest.mark.long
def test_after_the_same_fault_twice_the_script_uses_its_checkpoint(sandbox):
    sandbox.script("150", "bad-step")
    job = start(sandbox, ranks=1)
    wait_for_log(job, "attempt 2 resumed at step 3, not from memory, since the job failed twice in the same way")

    assert [step > CHECKPOINT_STEP for step in first_steps(finish(sandbox, job))] == [False, True, False]


@pytest.mark.long
def test_a_state_that_will_not_load_is_tried_once(sandbox):
    job = start(sandbox)
    wait_until_kept(sandbox, job)
    touch(sandbox, "unloadable-1", "kill-0")
    wait_until_kept(sandbox, job, 2)

    assert "keep() could not load step" in finish(sandbox, job).acted_on[1]["summary"]
    assert first_steps(job, 0)[-1] == first_steps(job, 1)[-1] == CHECKPOINT_STEP


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "file", "why"),
    [
        (
            ["--keep-memory=300K"],
            "nothing",
            r"two copies of its node's state need 768 KiB, and --keep-memory is 300 KiB",
        ),
        ([], "start-1", "rank 0 began at step 3 and rank 1 at step 7. Set kept.step alike on every rank"),
        ([], "unreadable-1", r"on rank 1, a snapshot met OSError\('the index is gone'\)"),
    ],
)
def test_trouble_costs_one_warning_and_frees_the_memory(sandbox, flags, file, why):
    if file == "start-1":
        sandbox.script("7", file)
    job = start(sandbox, *flags)
    job.wait_for_output("begins at", 2)
    touch(sandbox, file)
    wait_for_log(job, "not keeping")
    job.wait_for(lambda: int(live_report(sandbox)["keeping"]["bytes"]) == 0, "the buffers to be freed")

    assert len(re.findall(f"not keeping new steps: .*{why}", finish(sandbox, job).stderr)) == 1, job.log
    assert job.acted_on == []


@pytest.mark.gpu
def test_nothing_that_was_queued_behind_a_hung_collective_is_kept(sandbox):
    job = start(sandbox, backend="nccl")
    break_once_kept(sandbox, job, ["crossed"])

    assert finish(sandbox, job).stdout.count("restored: True, right: True") == 2, job.log
    assert job.acted_on[0]["aborted"] == 2


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_sidecar_keeps_it_and_so_does_one_that_comes_late(sandbox, backend):
    socket = f"{sandbox.env['NCCL_SUPERVISOR_RUNTIME_DIR']}/s"
    torchrun = [*TORCHRUN, "--standalone", "--max-restarts=1", COUNTING, "-", backend]
    trainer = sandbox.spawn(*torchrun, env={"NCCL_SUPERVISOR_SOCKET": socket})
    trainer.wait_for_output("begins at")
    for _ in range(2):
        sidecar = sandbox.agent(f"--socket={socket}")
        known = int(wait_until_kept(sandbox, sidecar)["kept_step"])
        sidecar.process.terminate()
        sidecar.finish(128 + signal.SIGTERM)
    sidecar = sandbox.agent(f"--socket={socket}")
    [known] = break_once_kept(sandbox, sidecar, ["kill-0"], past=known)

    assert first_steps(finish(sandbox, trainer))[1] >= known, trainer.log
