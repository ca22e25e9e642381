"""Faults that make no noise, with real workers. tests/scripts/silent.py has the stories."""

import json
import re
import sys

import pytest

from support.sandbox import BACKENDS, SCRIPTS, TORCHRUN

SCRIPT = SCRIPTS / "silent.py"
FAULT_STEP = 60
NEEDS_TRACEPOINTS = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs sys.monitoring")
NCCL = BACKENDS[1:]


def start(sandbox, story, backend, *flags, ranks=3, **options):
    return sandbox.start(f"--nproc-per-node={ranks}", "--job=silent", *flags, SCRIPT, story, backend, **options)


def found(job, count=1):
    job.wait_for(lambda: job.report_path.exists() and len(job.acted_on) >= count, f"{count} incidents")
    return job.acted_on[count - 1]


def finish(sandbox, job):
    (sandbox.folder / "enough").touch()
    return job.finish()


def named(incident):
    return incident["kind"], incident["ranks"], incident["action"]


def first_steps(job):
    return [int(step) for step in re.findall(r"rank 0 begins at step (\d+)", job.stdout)]


def holds_the_fault(incident):
    numbers = incident["bad_numbers"]
    return int(numbers["clean_step"] or 0) < FAULT_STEP <= int(numbers["bad_step"])


# Collectives that return


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("story", "odd", "usual"),
    [
        pytest.param("wrong_dtype", "all_reduce on Int[256]", "all_reduce on Float[256]", marks=pytest.mark.long),
        pytest.param("wrong_size", "broadcast on Float[252]", "broadcast on Float[256]", marks=pytest.mark.long),
        ("wrong_operator", "with op=MAX", "with op=SUM"),
    ],
)
def test_a_wrong_collective_that_returns_is_named_and_what_came_of_it_is_never_restored(
    sandbox, backend, story, odd, usual
):
    job = start(sandbox, story, backend, "--max-restarts=1", "--keep-dir=kept", "--keep-every=1s")
    incident = found(job)
    job.wait_for(lambda: len(first_steps(job)) == 2, "the restart")

    assert named(incident) == ("mismatch", [1], "restart"), job.log
    assert re.search(rf"{re.escape(odd)} as #\d+ .* where ranks 0, 2 called .*{re.escape(usual)}$", incident["summary"])
    assert re.match(r"rank 1 called it at silent.py:\d+ .*# wrong$", incident["details"][0]), incident
    assert first_steps(job)[1] < FAULT_STEP
    assert len(finish(sandbox, job).acted_on) == 1


@pytest.mark.parametrize("backend", NCCL)
def test_so_is_a_broadcast_from_another_root(sandbox, backend):
    incident = found(job := start(sandbox, "wrong_root", backend))

    assert named(incident) == ("mismatch", [1], "fail"), job.log
    assert "with src=1 as #" in incident["summary"]


@pytest.mark.long
def test_a_later_launch_does_not_resume_from_after_a_wrong_collective(sandbox):
    flags = "--keep-dir=kept", "--keep-every=0.1s"
    start(sandbox, "wrong_dtype", "gloo", *flags).finish(1)

    manifests = (sandbox.folder / "kept").glob("*/manifest.json")
    resumable = [json.loads(path.read_text())["step"] for path in manifests if not any(path.parent.glob("retired*"))]
    assert all(step < FAULT_STEP for step in resumable)
    assert list((sandbox.folder / "kept").glob("step-*"))


@pytest.mark.long
def test_a_restart_that_comes_before_the_next_read_does_not_resume_from_after_it(sandbox):
    job = start(sandbox, "wrong_long_before_a_read", "gloo", ranks=2)
    job.wait_for(lambda: first_steps(job), "the first step")
    job.wait_for(lambda: int(sandbox.json("status")[0]["keeping"]["kept_step"] or 0) > FAULT_STEP, "a spoiled step")
    assert sandbox.command("restart", "silent").returncode == 0
    job.wait_for(lambda: len(first_steps(job)) == 2, "the restart")

    assert (first_steps(job), named(found(job))) == ([0, 0], ("mismatch", [0, 1], "none")), job.log


@pytest.mark.long
def test_one_that_comes_while_no_supervisor_runs_is_found_by_the_next(sandbox):
    daemon = sandbox.serve()
    job = start(sandbox, "wrong_when_told", "gloo", f"--supervisor={daemon.address}")
    job.wait_for(lambda: first_steps(job), "the first step")
    daemon.process.kill()
    daemon.process.wait()
    (sandbox.folder / "mismatch").touch()
    job.wait_for_output("has been read")
    sandbox.serve(port=daemon.port)

    assert named(found(job)) == ("mismatch", [1], "fail"), job.log


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_one_that_recurs_is_found_though_the_recorder_holds_only_a_moment(sandbox, backend):
    small = {"TORCH_FR_BUFFER_SIZE": "1000", "TORCH_NCCL_TRACE_BUFFER_SIZE": "1000"}
    job = start(sandbox, "wrong_in_every_fast_step", backend, "--on-wrong-collective=Report", env=small)

    assert named(incident := found(job)) == ("mismatch", [1], "none"), job.log
    assert incident["outcome"] == "training goes on, since --on-wrong-collective is `report`"


def test_one_in_a_short_job_is_reported_at_its_end(sandbox):
    job = start(sandbox, "wrong_in_a_short_job", "gloo", "--on-wrong-collective=report").finish()

    assert [named(each) for each in job.acted_on] == [("mismatch", [1], "none")], job.log


# Replicas


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("story", "ranks", "parameter"),
    [
        ("flips_a_bit", [1], "model.module.2.weight"),
        pytest.param("bypasses_ddp", [0, 1, 2], "model.0.weight", marks=pytest.mark.long),
        pytest.param("hsdp_drifts", [1, 3], "model.0.weight", marks=pytest.mark.long),
    ],
)
def test_replicas_that_drift_are_reported_once_and_training_goes_on(sandbox, backend, story, ranks, parameter):
    incident = found(job := start(sandbox, story, backend, ranks=max(3, ranks[-1] + 1)))

    assert named(incident) == ("divergence", ranks, "none"), job.log
    assert holds_the_fault(incident) and incident["bad_numbers"]["parameter"] == parameter
    assert incident["summary"].endswith(f"the first is {parameter}")
    assert len(finish(sandbox, job).acted_on) == 1


# Numbers that are not finite


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("story", "kind"), [("skips_a_step", "divergence"), ("nan_in_the_loss", "numeric")])
def test_a_restart_for_bad_numbers_goes_back_to_a_good_step(sandbox, backend, story, kind):
    job = start(sandbox, story, backend, "--on-bad-numbers=restart", "--max-restarts=1")
    incident = found(job)
    job.wait_for(lambda: len(first_steps(job)) == 2, "the restart")
    job.wait_for(lambda: "well past" in job.stdout.rpartition("begins at")[2], "the steps after the fault")

    assert named(incident) == (kind, [1], "restart") and holds_the_fault(incident), job.log
    assert first_steps(job)[1] < FAULT_STEP
    assert first_steps(job)[1] or "no step had been kept" in job.stderr or "by step" in incident["summary"], job.log
    if kind == "numeric":
        assert f"became NaN or infinite in step {FAULT_STEP}, and so had model.module.0.weight" in incident["summary"]
    assert len(finish(sandbox, job).acted_on) == 1


@pytest.mark.long
def test_the_job_fails_if_the_same_step_goes_bad_again(sandbox):
    flags = "--on-bad-numbers=restart", "--max-restarts=5"
    job = start(sandbox, "nan_without_a_loss", "gloo", *flags, env={"AGAIN": "1"}, ranks=2).finish(1)

    assert [named(each) for each in job.acted_on] == [("numeric", [], "restart"), ("numeric", [], "fail")]
    assert all(map(holds_the_fault, job.acted_on)) and "commit(loss=loss)" in job.acted_on[0]["hint"]


@pytest.mark.long
def test_a_job_that_is_to_fail_does_so_though_its_launcher_has_restarts_left(sandbox):
    command = *TORCHRUN, "--standalone", "--nproc-per-node=2", "--max-restarts=2", SCRIPT, "nan_in_the_loss", "gloo"
    job = sandbox.agent("--on-bad-numbers=fail", "--", *command).finish(1)

    assert [named(each) for each in job.acted_on] == [("numeric", [1], "fail")], job.log
    assert (job.report["state"], first_steps(job)) == ("failed", [0]), job.log


@pytest.mark.long
def test_a_loss_that_stays_infinite_is_a_fault_though_its_steps_are_skipped(sandbox):
    flags = "--on-bad-numbers=FAIL", "--max-restarts=5"
    [incident] = start(sandbox, "skips_every_step_for_its_loss", "gloo", *flags, ranks=2).finish(1).acted_on

    assert named(incident) == ("numeric", [1], "fail")
    assert f"in step {FAULT_STEP}, and still was" in incident["summary"]


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_job_that_slows_down_is_reported_with_its_late_rank(sandbox, backend):
    job = start(sandbox, "slows_down", backend, ranks=2)
    job.wait_for_output("rank 0 did step 120")
    (sandbox.folder / "slow").touch()
    [incident] = job.wait_for(lambda: [each for each in job.report["incidents"] if each["kind"] == "slowdown"], "it")

    assert named(incident) == ("slowdown", [1], "none"), job.log
    assert any(re.match(r"GPU \d of rank 1 runs at", line) for line in incident["details"]) == (backend == "nccl")


# Healthy jobs


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_what_differs_by_right_is_no_incident(sandbox, backend):
    job = start(sandbox, "healthy_until_told", backend)
    job.wait_for_output("rank 0 did step 30" if backend == "nccl" else "rank 0 did step 70")
    job.wait_for(lambda: int(sandbox.json("status")[0]["keeping"]["kept_step"] or 0) >= 25, "a kept step")
    assert job.acted_on == [] and "not keeping" not in job.stderr and "cannot" not in job.stderr, job.log

    (sandbox.folder / "drift").touch()
    assert named(drift := found(job)) == ("divergence", [1], "none"), job.log
    assert drift["bad_numbers"]["parameter"] == "model.module.0.bias"
    (sandbox.folder / "mismatch").touch()
    assert named(mismatch := found(job, 2)) == ("mismatch", [2], "fail")
    assert "all_reduce on Int[256]" in mismatch["summary"]


@pytest.mark.long
@pytest.mark.parametrize(
    ("story", "ends_wrongly"),
    [("all_make_a_refused_call", True), ("one_makes_a_refused_call", False), ("makes_its_group_again", True)],
)
def test_numbers_that_stand_for_different_collectives_are_not_compared(sandbox, story, ends_wrongly):
    job = start(sandbox, story, "gloo", "--on-wrong-collective=report", ranks=2).finish()

    assert ["Int[256]" in each["summary"] for each in job.acted_on] == [True] * ends_wrongly, job.log


# CUDA graphs


@NEEDS_TRACEPOINTS
@pytest.mark.parametrize("backend", NCCL)
@pytest.mark.parametrize(
    "story", ["hangs_beside_a_graph", "hangs_beside_a_graph_and_a_call", "hangs_beside_a_compiled_step"]
)
def test_the_rank_that_does_not_replay_is_named(sandbox, backend, story):
    job = start(sandbox, story, backend, "--hang-timeout=3").finish(1)

    [incident] = job.acted_on
    assert named(incident) == ("hang", [1], "fail") and "CUDA graph" in incident["summary"], job.log
    assert any(line.endswith("# culprit") for line in incident["details"]), incident


@NEEDS_TRACEPOINTS
@pytest.mark.parametrize("backend", NCCL)
def test_so_is_one_that_leaves(sandbox, backend):
    job = start(sandbox, "leaves_a_graph", backend).finish(1)

    assert [named(each) for each in job.acted_on] == [("exit", [1], "fail")], job.log


@pytest.mark.parametrize("backend", NCCL)
def test_a_long_kernel_is_no_hang(sandbox, backend):
    job = start(sandbox, "long_kernels_beside_graphs", backend, "--hang-timeout=3", ranks=2).finish()

    assert job.acted_on == [], job.log
