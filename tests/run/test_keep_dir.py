"""--keep-dir with real workers: later launches, other jobs, damaged files, bad disks and another world size."""

import os
import re
import signal
import subprocess

import pytest
import torch

import nccl_supervisor
from support.keeping import IDLE, first_steps, live_report, wait_until_kept
from support.sandbox import BACKENDS, SCRIPTS, TORCHRUN

pytestmark = pytest.mark.long

COUNTING = [SCRIPTS / "counting.py", "-", "gloo"]
FLAGS = [*IDLE, "--keep-dir=kept"]
TERMINATED = 128 + signal.SIGTERM


def written_steps(sandbox):
    """The newest last."""
    return sorted(int(path.parent.name.split("-")[1]) for path in sandbox.folder.glob("kept/*/manifest.json"))


def wait_for_line(job, text):
    job.wait_for(lambda: text in job.stderr, repr(text))


def preempt(sandbox, job):
    """Returns the step that it has written."""
    wait_until_kept(sandbox, job, past=max(written_steps(sandbox), default=3))
    job.process.terminate()
    return int(re.findall(r"wrote step ([\d,]+) to --keep-dir", job.finish(TERMINATED).stderr)[-1].replace(",", ""))


def test_a_folder_serves_the_launches_of_one_job_until_that_succeeds(sandbox):
    first = preempt(sandbox, sandbox.start(*FLAGS, *COUNTING))
    second = preempt(sandbox, job := sandbox.start(*FLAGS, *COUNTING))
    assert (first_steps(job), written_steps(sandbox)) == ([first], [first, second])

    (sandbox.folder / "finish").touch()
    other = sandbox.run("--keep-dir= ./kept/", "--job=another", *COUNTING)
    assert re.search(
        r"cannot use --keep-dir: .*kept: it belongs to job counting-\w+, and this is another", other.stderr
    )
    assert (first_steps(other), written_steps(sandbox)) == ([3], [first, second])

    [weights] = sandbox.folder.glob(f"kept/step-{second}-*/weights-*")
    weights.write_bytes(weights.read_bytes()[:-1] + b"\1")
    job = sandbox.run(*FLAGS, *COUNTING)
    assert f"passing over a step in --keep-dir: on rank 0, {weights} does not match its checksum" in job.stderr
    assert f"begins at step {first}, restored: True, right: True" in job.stdout
    assert "no later launch will resume from --keep-dir" in job.stderr

    job = sandbox.run(*FLAGS, *COUNTING)
    assert re.search(
        r"not resuming from --keep-dir: step [\d,]+ is there, but .* a script which had finished", job.stderr
    )
    assert first_steps(job) == [3]


@pytest.fixture
def small_disk(sandbox):
    (folder := sandbox.folder / "kept").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "small", folder], capture_output=True).returncode:
        pytest.skip("cannot mount a tmpfs")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def test_training_goes_on_while_the_disk_is_full_read_only_or_hung(sandbox, small_disk):
    def wait_for_trouble(text):
        job.wait_for(lambda: text in (live_report(sandbox).get("keeping") or {}).get("keep_dir_trouble", "?"), text)
        assert f"{text}. Training goes on." in job.stderr
        assert nccl_supervisor.load_kept(small_disk).step == written_steps(sandbox)[-1]

    def remount(options):
        return subprocess.run(["mount", "-o", f"remount,{options}", small_disk], capture_output=True).returncode == 0

    job = sandbox.start(*FLAGS, "--keep-every=0.3", "--shutdown-timeout=2", *COUNTING)
    wait_for_line(job, "wrote step")
    sandbox.script("", "grow-0")
    wait_for_trouble("No space left on device")
    job.wait_for(lambda: remount("ro"), "a moment without an open file")
    wait_for_trouble("Read-only file system")
    assert remount("rw,size=32m")
    job.wait_for(lambda: job.stderr.count("wrote step") == 2, "the writes to work again")

    os.mkfifo(small_disk / "pipe")
    (small_disk / "pipe").replace(small_disk / "owner.json")  # To open it takes for ever.
    job.wait_for(lambda: int(live_report(sandbox)["keeping"]["step"]) > written_steps(sandbox)[-1] + 60, "more steps")
    job.process.terminate()
    last = written_steps(sandbox)[-1]
    assert re.search(rf"longer than --shutdown-timeout .* step {last:,} stays", job.finish(TERMINATED).stderr), job.log
    assert nccl_supervisor.load_kept(small_disk)["weights"].eq(last).all()
    assert job.acted_on == []


@pytest.mark.parametrize("backend", BACKENDS)
def test_shards_are_cut_anew_for_another_world_size_and_made_whole_by_load_kept(sandbox, backend):
    script = [SCRIPTS / "keeping_resized.py", "fsdp", backend]
    step = preempt(sandbox, sandbox.start("--keep-dir=kept", "--nproc-per-node=3", *script))

    loaded, saved = nccl_supervisor.load_kept(sandbox.folder / "kept"), torch.load(sandbox.folder / f"state-{step}.pt")
    torch.testing.assert_close(dict(loaded["model"]), saved["model"], rtol=0, atol=0)
    torch.testing.assert_close(loaded["optimizer"]["state"], saved["optimizer"], rtol=0, atol=0)

    (sandbox.folder / "finish").touch()
    job = sandbox.run("--keep-dir=kept", "--nproc-per-node=2", *script)  # It compares what it has restored.
    assert job.stdout.count("of 2 restored: True, resized: True, fresh on") == 2, job.log
    assert f"resumed at step {step} on another number of ranks from --keep-dir" in job.stderr


def test_the_companion_writes_when_its_launcher_fails_and_resumes_from_there(sandbox):
    command = ["--keep-dir=kept", "--", *TORCHRUN, "--standalone", *COUNTING]
    job = sandbox.agent(*command)
    known = int(wait_until_kept(sandbox, job, past=5)["kept_step"])
    (sandbox.folder / "kill-0").touch()
    job.finish(1)
    assert written_steps(sandbox)[-1] >= known, job.log

    (sandbox.folder / "finish").touch()
    assert first_steps(sandbox.agent(*command).finish()) == written_steps(sandbox)[-1:]


def test_a_sidecar_writes_when_its_pod_is_evicted(sandbox):
    socket = f"{sandbox.env['NCCL_SUPERVISOR_RUNTIME_DIR']}/s"
    sidecar = sandbox.agent(f"--socket={socket}", "--keep-dir=kept")
    trainer = sandbox.spawn(*TORCHRUN, "--standalone", *COUNTING, env={"NCCL_SUPERVISOR_SOCKET": socket})
    known = int(wait_until_kept(sandbox, sidecar, past=5)["kept_step"])
    trainer.process.terminate()
    trainer.process.wait()
    sidecar.process.terminate()
    sidecar.finish(TERMINATED)
    assert nccl_supervisor.load_kept(sandbox.folder / "kept").step >= known
    assert list(sandbox.folder.glob("kept/*/retired.txt")) == []


def test_a_trainer_with_a_plain_module_resumes_but_not_on_more_ranks_while_it_counts_epochs(sandbox):
    script = [SCRIPTS / "keeping_epochs.py", "-", "gloo"]
    job = sandbox.start(*FLAGS, "--max-restarts=1", *script)
    known = int(wait_until_kept(sandbox, job)["kept_step"])
    assert sandbox.command("restart").returncode == 0
    wait_until_kept(sandbox, job, attempt=1, past=known)
    job.wait_for_output("begins at step", count=2)
    job.process.terminate()
    assert first_steps(job.finish(TERMINATED))[1] >= known

    job = sandbox.start(*FLAGS, "--nproc-per-node=2", *script)
    job.wait_for_output("rank 0 begins at step 0")
    wait_for_line(job, "the world size has changed, and the Trainer's steps depend on it")


def test_ranks_that_leave_from_a_signal_handler_retire_no_step(sandbox):
    """Below a Python wrapper, where state is kept too."""
    trainer = sandbox.script(
        "import runpy, signal, sys\n"
        "signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))\n"
        f"sys.path.insert(0, {str(SCRIPTS)!r})\n"
        "runpy.run_module('counting')\n",
        "trainer.py",
    )
    wrapper = sandbox.script(
        f"import subprocess, sys\nsubprocess.check_call([sys.executable, '{trainer}', '-', 'gloo'])"
    )
    job = sandbox.start(*FLAGS, wrapper)
    known = int(wait_until_kept(sandbox, job, past=10)["kept_step"])
    os.kill(live_report(sandbox)["ranks"][0]["pid"], signal.SIGTERM)
    assert "from a signal handler" in job.finish(0).stderr

    (sandbox.folder / "finish").touch()
    assert first_steps(sandbox.run(*FLAGS, wrapper))[0] >= known
