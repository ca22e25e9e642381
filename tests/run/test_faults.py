"""Each fault that users report, with real workers: its kind, its ranks, and the words that a person needs."""

import importlib.metadata
import os
import re
import sys
from dataclasses import dataclass

import pytest

from support.sandbox import BACKENDS, NEVER, SCRIPTS, TORCH_VERSION

# A fault that can be proved must not wait for a timeout, nor an idle rank for the busy one.
PROOF = [f"--hang-timeout={NEVER}", f"--busy-timeout={NEVER}"]
IDLE = ["--hang-timeout=2", f"--busy-timeout={NEVER}"]


@dataclass
class Fault:
    story: str
    kind: str
    ranks: list
    words: list
    flags: list
    world: int = 2
    backends: tuple = ("gloo", "nccl")


GLOO, NCCL = ("gloo",), ("nccl",)
STEP_4 = "all_reduce #4 of the default group"
FAULTS = [
    Fault("killed", "crash", [1], ["killed by SIGKILL", "no evidence that memory ran out"], PROOF),
    Fault("segfault", "crash", [1], ["SIGSEGV", "in segfault: ctypes.string_at(0)"], PROOF),
    Fault("aborts", "crash", [1], ["SIGABRT", "os.abort()"], PROOF),
    Fault("raises_and_lives_on", "crash", [1], ["raised ValueError: bad batch", "faults.py:"], PROOF),
    Fault("raises_and_destroys", "crash", [1], ["raised ValueError: bad batch", "in raises_and_destroys"], PROOF),
    Fault("exits_and_so_do_its_victims", "crash", [1], ["status 3", "sys.exit(3)"], PROOF),
    Fault("exits_and_lingers", "crash", [1], ["status 3", "sys.exit(3)"], PROOF),
    Fault("bad_argument", "crash", [1], ["in bad_argument"], PROOF, backends=GLOO),
    Fault("catches_what_left_its_group", "crash", [1], ["raised ValueError: bad batch"], PROOF),
    Fault("leaves_while_its_peer_handles_something_else", "exit", [1], ["exited with status 0"], PROOF),
    Fault("cuda_out_of_memory", "crash", [1], ["CUDA ran out of memory"], PROOF, backends=NCCL),
    Fault("vanishes", "exit", [1], ["exited with status 0 while it was needed for all_reduce"], PROOF),
    Fault("returns_early", "exit", [1], [STEP_4, "in returns_early: sys.exit()"], PROOF),
    Fault("destroys_early", "exit", [1], ["destroyed its group", STEP_4], PROOF),
    Fault("leaves_before_init", "exit", [1], ["never reached"], PROOF),
    Fault("runs_out_of_batches", "mismatch", [1], ["barrier as #8", "dist.barrier()", "uneven data"], PROOF, 3),
    Fault("skips_a_batch", "mismatch", [1], ["all_gather as #8", "a skipped step"], PROOF, 3),
    Fault("lone_barrier", "mismatch", [0], ["in lone_barrier: dist.barrier()", "dist.all_reduce(gradient"], PROOF, 3),
    Fault("evaluates_through_ddp", "mismatch", [0], ["called broadcast", "model.module"], PROOF, 3),
    Fault("fsdp_skips_a_module", "mismatch", [1], ["all_gather on Float[3104]", "only some ranks run"], PROOF, 3),
    Fault("wrong_size", "mismatch", [1], ["Float[512]", "Float[256]"], PROOF, 3),
    Fault("too_small", "mismatch", [1], ["Float[256]", "in too_small"], PROOF, 3),
    Fault("wrong_dtype", "mismatch", [1], ["Double[256]", "Float[256]"], PROOF, 3),
    Fault("barrier_in_finally", "mismatch", [1], ["had raised ValueError: bad batch", "Fix the exception"], PROOF, 3),
    Fault("wrong_root", "mismatch", [2], ["called broadcast from rank 1 as #4", "same source"], PROOF, 3, GLOO),
    Fault("wrong_members", "mismatch", [2], ["made group 1 for ranks 1-2", "call new_group"], PROOF, 3, GLOO),
    Fault("wrong_splits", "mismatch", [0, 2], ["sent 12 elements to rank 0", "all_to_all #7"], PROOF, 3, GLOO),
    Fault("gathers_a_sharded_state_alone", "mismatch", [0], ["Gathering a sharded state"], PROOF, 3, GLOO),
    Fault("calls_a_library_from_a_thread", "mismatch", [1], ["in log_metrics: ", "inside metrics/sync.py:1"], PROOF, 3),
    Fault("misses_a_monitored_barrier", "hang", [2], ["ranks 0-1 timed out", "in stuck"], IDLE, 3, GLOO),
    Fault("crossed_groups", "deadlock", [1], ["all_reduce #2 of group 1 (ranks 0-2)", STEP_4], PROOF, 3),
    Fault("both_receive", "deadlock", [1, 2], ["a receive from rank 2", "One side must send"], PROOF, 3),
    Fault("both_receive_by_handle", "deadlock", [0, 1], ["One side must send"], IDLE),
    Fault("idle", "hang", [1], [f"never reached {STEP_4}", "is idle at faults.py:", "threading.Event().wait()"], IDLE),
    Fault("idle_in_a_training_thread", "hang", [1], ["in step: dist.all_reduce", "in stuck"], IDLE, 2, GLOO),
    Fault("stuck_loader", "hang", [1], ["is waiting for data", "in stuck_loader", "DataLoader worker"], IDLE),
    Fault("holds_the_gil", "hang", [1], ["with the GIL held", "PyDLL(None).sleep(3600)"], IDLE),
    Fault("stopped", "hang", [1], ["rank 1 is stopped"], IDLE),
    Fault("stuck_in_the_store", "hang", [1], ['store.get("never set")'], IDLE),
    Fault("waiters_free_memory", "hang", [1], [STEP_4], IDLE, backends=NCCL),
    Fault("idle_beside_its_own_collective", "hang", [1], ["rank 1 is idle"], IDLE, backends=NCCL),
    Fault("idle_after_a_refused_call", "hang", [1], ["never reached all_reduce", "rank 1 is idle"], IDLE),
    Fault("never_inits", "hang", [1], ["never reached", "is idle"], IDLE),
    Fault("never_makes_the_group", "hang", [1], ["never reached", "ranks 0-1", "step(dist.new_group())|in step"], IDLE),
    Fault("never_comes_to_a_split", "hang", [1], ["never reached split_group", "in stuck"], IDLE, 3, NCCL),
    Fault("chain", "hang", [3], ["of group 2 (ranks 2-3)", "a receive from rank 2"], IDLE, 4),
    Fault("group_times_out_first", "hang", [1], ["rank 0 timed out", "PyTorch's own timeout"], PROOF),
    Fault("destroy_never_returns", "hang", [1], ["never came out of destroy_process_group"], IDLE),
    Fault(
        "freezes_after_the_destroy", "hang", [1], ["froze after training", "PyDLL(None)"], ["--busy-timeout=5"], 2, GLOO
    ),
    # The busy timeout also bounds NCCL's set-up.
    Fault("freezes_after_the_destroy", "hang", [1], ["froze after training"], ["--busy-timeout=25"], 2, NCCL),
    Fault("cut_link", "network", [], ["no rank is to blame"], PROOF),
    Fault("everyone_idle", "stall", [], ["every rank has been idle", "in stuck"], [*PROOF, "--stall-timeout=2"]),
]


def cases():
    for fault in FAULTS:
        for backend in fault.backends:
            marks = [pytest.mark.gpu] if backend == "nccl" else []
            yield pytest.param(fault, backend, id=f"{fault.story}-{backend}", marks=marks)


def play(sandbox, story, backend, flags, world=2, **options):
    return sandbox.start(f"--nproc-per-node={world}", *flags, SCRIPTS / "faults.py", story, backend, **options)


def only_incident(job):
    assert len(job.acted_on) == 1, job.log
    return job.acted_on[0]


def printed_incident(job):
    return job.stderr[job.stderr.index("supervisor: attempt 0:") :]


@pytest.mark.parametrize(("fault", "backend"), list(cases()))
def test_the_cause_is_named(sandbox, fault, backend):
    job = play(sandbox, fault.story, backend, fault.flags, fault.world).finish(1)

    incident = only_incident(job)
    assert (incident["kind"], incident["ranks"], incident["action"]) == (fault.kind, fault.ranks, "fail"), job.log
    for words in fault.words:
        assert any(choice in printed_incident(job) for choice in words.split("|")), job.log
    assert "not watching" not in job.stderr, job.log
    assert "cannot " not in "".join(re.findall("supervisor: rank.*", job.stderr)), job.log


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_busy_rank_gets_the_busy_timeout(sandbox, backend):
    job = play(sandbox, "spins", backend, ["--hang-timeout=1", "--busy-timeout=20"]).finish(1)

    incident = only_incident(job)
    assert (incident["kind"], incident["ranks"]) == ("hang", [1])
    assert re.search(r"rank 0 has waited 2\d s .*\n  rank 1 is working at rig.py:\d+ in burn", job.stderr), job.log
    assert re.search(r"waited 1\d s for rank 1 in all_reduce #4 .* \(acting in", job.stderr), job.log


def test_a_rank_that_polls_is_reported_and_then_stopped(sandbox):
    job = play(sandbox, "stale_lock", "gloo", ["--hang-timeout=2", "--busy-timeout=9"]).finish(1)

    noted, acted_on = job.report["incidents"]
    assert [(each["kind"], each["ranks"]) for each in (noted, acted_on)] == [("hang", [1])] * 2
    assert (noted["action"], acted_on["action"]) == ("none", "fail")
    assert re.match(r"rank 1 is polling at rig.py:\d+ in wait_for_file", noted["details"][1])
    assert acted_on["phases"]["detect_s"] >= 8.5


def test_an_all_to_all_that_returns_with_too_little_is_reported(sandbox):
    incident = only_incident(play(sandbox, "sends_too_little", "gloo", PROOF, 3).finish(0))

    assert (incident["kind"], incident["ranks"], incident["action"]) == ("mismatch", [1, 2], "none")
    assert "sent 1 element to rank 1, which expected 2, in all_to_all #9" in incident["summary"]


def test_a_second_init_that_fails_blames_neither_the_late_rank_nor_the_network(sandbox):
    """Which side of a pair dials depends on their ports, so Gloo is refused in one run and hangs in the next."""
    job = play(sandbox, "inits_again", "gloo", IDLE, 4).finish(1)

    incident = only_incident(job)
    assert incident["kind"] in ("crash", "deadlock"), job.log
    assert "again, after destroy_process_group" in incident["summary"]
    assert "PrefixStore" in incident["hint"]


@pytest.mark.parametrize("backend", BACKENDS)
def test_roots_and_splits_are_in_the_evidence(sandbox, backend):
    job = play(sandbox, "idle_after_calls_with_arguments", backend, IDLE).finish(1)

    culprit = only_incident(job)["evidence"]["ranks"][0]
    broadcast, reduce, exchange = culprit["look"]["collectives"][-3:]
    assert (culprit["rank"], broadcast["root"], reduce["root"]) == (1, 1, 0), job.log
    assert [list(map(int, exchange[side])) for side in ("sends", "expects")] == [[4, 4], [2, 4]]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_job_whose_ranks_all_block_is_reported_and_its_time_is_lost(sandbox, backend):
    job = play(sandbox, "everyone_idle", backend, IDLE)
    job.wait_for(lambda: "set --stall-timeout" in job.stderr, "the stall's report")

    [report] = sandbox.json("status")
    [incident] = report["incidents"]
    assert (incident["kind"], incident["action"], report["state"]) == ("stall", "none", "running")
    assert "in stuck: threading.Event().wait()" in incident["details"][0]
    assert report["lost_s"] >= 2
    assert "STALLED" in sandbox.command("status").stdout


@pytest.mark.gpu
def test_a_mismatch_that_nccl_lets_through_is_told_at_the_end(sandbox):
    flags = [*PROOF, "--on-wrong-collective=report"]  # Or a read that came before the end would end the attempt.
    incident = only_incident(play(sandbox, "evaluates_through_ddp_unnoticed", "nccl", flags, 3).finish(0))

    assert (incident["kind"], incident["ranks"], incident["action"]) == ("mismatch", [0], "none")


@pytest.mark.gpu
def test_a_gpu_that_never_starts_the_collective(sandbox):
    job = play(sandbox, "gpu_never_starts", "nccl", ["--hang-timeout=2", "--busy-timeout=20"], 3).finish(1)

    assert only_incident(job)["ranks"] == [1]
    assert re.search(f"hang: the GPU of rank 1 on .* never started {STEP_4}", job.stderr), job.log


@pytest.mark.gpu
def test_groups_whose_kernels_wait_for_each_other_are_all_aborted(sandbox):
    job = play(sandbox, "crossed_groups", "nccl", PROOF, 3).finish(1)

    assert only_incident(job)["aborted"] == 3, job.log


@pytest.mark.gpu
def test_a_gpu_that_never_starts_a_bucket_of_ddp(sandbox):
    job = play(sandbox, "gpu_never_starts_a_bucket", "nccl", ["--hang-timeout=2", "--busy-timeout=20"], 3).finish(1)

    assert only_incident(job)["ranks"] == [1], job.log
    assert re.search("hang: the GPU of rank 1 on .* never started all_reduce", job.stderr), job.log


@pytest.mark.skipif(TORCH_VERSION < (2, 16), reason="Gloo records sends and receives since torch 2.16")
def test_the_peer_of_a_handle_is_known_where_gloo_records_it(sandbox):
    job = play(sandbox, "receives_by_handle_from_one_of_two", "gloo", IDLE, 3).finish(1)

    assert (only_incident(job)["kind"], only_incident(job)["ranks"]) == ("hang", [1]), job.log
    assert "a receive from rank 1" in printed_incident(job)


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_culprits_traceback_is_printed_once(sandbox, backend):
    job = play(sandbox, "raises", backend, PROOF).finish(1)

    assert job.stderr.count("[rank1]: ValueError: bad batch") == 1, job.log
    assert "--max-restarts is 0" in job.stderr
    shown = sandbox.command("incidents").stdout
    assert re.search(r"rank 1 raised ValueError at .*\n +Traceback(.|\n)*in raises\n", shown), shown


@pytest.mark.parametrize("backend", BACKENDS)
def test_torchfrtrace_reads_the_dumps_of_an_incident(sandbox, backend):
    if backend == "gloo" and TORCH_VERSION < (2, 13):
        pytest.skip("this torch's tool may not know Gloo")
    folder = only_incident(play(sandbox, "idle", backend, IDLE, 2).finish(1))["recorder_dumps"]

    assert sorted(os.listdir(folder)) == ["rank_0", "rank_1"]
    [torchfrtrace] = importlib.metadata.distribution("torch").entry_points.select(name="torchfrtrace")
    found = sandbox.spawn(sys.executable, "-m", torchfrtrace.module, folder).finish()
    for words in ("Not all ranks joining collective", "sequence number: 4", "missing ranks: {1}"):
        assert words in found.stdout + found.stderr, found.log


def test_our_own_sigkill_does_not_pass_for_the_cause(sandbox):
    job = sandbox.run(sandbox.script("import atexit, time\natexit.register(time.sleep, 3600)\n1 / 0"), status=1)

    assert [(rank["state"], rank["exit_status"]) for rank in job.report["ranks"]] == [("crashed", None)]
    assert "SIGKILL" not in sandbox.command("status", job.report["job"]).stdout


def test_a_python_that_is_killed_under_a_wrapper(sandbox):
    wrapper = f"{sys.executable} {SCRIPTS / 'faults.py'} killed gloo; sleep 3600"
    job = sandbox.run("--nproc-per-node=2", *PROOF, "--no-python", "sh", "-c", wrapper, status=1)

    assert (only_incident(job)["kind"], only_incident(job)["ranks"]) == ("crash", [1]), job.log


def test_a_traceback_that_went_to_a_file_is_printed_too(sandbox):
    job = play(sandbox, "raises", "gloo", [*PROOF, "--redirects=3", "--log-dir=logs"]).finish(1)

    assert job.stderr.count("[rank1]: ValueError: bad batch") == 1, job.log


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_hang_in_shutdown_ends_the_job_well_and_trains_nothing_again(sandbox, backend):
    job = play(sandbox, "never_shuts_down", backend, [*IDLE, "--max-restarts=3"]).finish(0)

    incident = only_incident(job)
    assert (incident["kind"], incident["ranks"], incident["action"]) == ("hang", [1], "none")
    assert "interpreter shutdown" in incident["summary"]
    assert (job.report["state"], job.report["attempt"]) == ("succeeded", 0)


def test_a_hang_in_shutdown_does_not_hide_a_failure(sandbox):
    job = play(sandbox, "fails_and_never_shuts_down", "gloo", [*IDLE, "--max-restarts=3"]).finish(1)

    assert (only_incident(job)["action"], job.report["attempt"]) == ("fail", 0)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_straggler_is_reported_with_its_cost_and_left_alone(sandbox, backend):
    job = play(sandbox, "slow_rank", backend, PROOF)
    job.wait_for(lambda: "straggler" in job.stderr, "the straggler's report")
    (sandbox.folder / "finish").touch()
    job.finish(0)

    [incident] = job.report["incidents"]
    assert (incident["kind"], incident["ranks"], incident["action"]) == ("straggler", [1], "none")
    assert int(re.search(r"costs about (\d+)% of the job's time", incident["summary"])[1]) > 30


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"])
@pytest.mark.parametrize(("story", "kind", "ranks"), [("idle", "hang", [1]), ("lone_barrier", "mismatch", [0])])
def test_blocking_wait_takes_precedence_and_faults_are_still_named(sandbox, name, story, kind, ranks):
    env = {name: "1", name.replace("BLOCKING_WAIT", "ASYNC_ERROR_HANDLING"): "1"}
    job = play(sandbox, story, "nccl", IDLE, 3, env=env).finish(1)

    assert (only_incident(job)["kind"], only_incident(job)["ranks"]) == (kind, ranks), job.log
    assert job.stderr.count("supervisor: blocking wait is set and takes precedence") == 1
    assert "NCCL error handling: blocking wait" in sandbox.command("status", job.report["job"]).stdout


@pytest.mark.gpu
@pytest.mark.parametrize(("story", "state"), [("cut_link", "COMM_ERROR"), ("group_times_out_first", "TIMEOUT")])
def test_the_watchdogs_report_becomes_evidence(sandbox, story, state):
    job = play(sandbox, story, "nccl", PROOF).finish(1)

    assert state in {seen["heartbeat"]["watchdog_error"] for seen in only_incident(job)["evidence"]["ranks"]}
