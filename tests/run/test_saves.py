"""A save that can finish does, whatever ends the attempt. One that is cut is named."""

import signal

import pytest

from support.sandbox import BACKENDS, NEVER, SCRIPTS, TORCHRUN

TWO = ["--nproc-per-node=2", f"--shutdown-timeout={NEVER}"]
SAVES = SCRIPTS / "background_saves.py"
long = pytest.mark.long

OWN_SAVER = """
import multiprocessing, os, pathlib, queue, signal, sys, threading, time
def save_weights():
    pathlib.Path("writing").touch()
    while not os.path.exists("disk is back"):
        time.sleep(0.05)
    pathlib.Path("saved").touch()
def save_when_asked(tasks):
    while tasks.get():
        pass
def save_hourly():
    while True:
        time.sleep(3600)
if __name__ == "__main__":
    threading.Thread(target=save_when_asked, args=[queue.Queue()], daemon=True).start()
    threading.Thread(target=save_hourly, daemon=True).start()
    if "handler" in sys.argv:
        signal.signal(signal.SIGTERM, lambda *_: (print("handled"), sys.exit(143)))
    how = sys.argv[1]
    saver = (threading.Thread if how == "thread" else multiprocessing.get_context(how).Process)(target=save_weights)
    saver.start()
    if "tell" in sys.argv:
        from nccl_supervisor.ncclext.runtime.current import monitor
        for word, holds in [("seen", lambda: monitor._save_sent), ("awaited", lambda: monitor._save_is_awaited)]:
            while not holds() and not os.path.exists("go on"):
                time.sleep(0.01)
            print(word, flush=True)
    if "then die" in sys.argv:
        saver.join()
        os.kill(os.getpid(), signal.SIGKILL)
    while not os.path.exists("die"):
        time.sleep(0.05)
    os.kill(os.getpid(), signal.SIGKILL)
"""


def wait_until_writing(sandbox, job):
    job.wait_for((sandbox.folder / "writing").exists, "the save")


def let_the_save_finish(sandbox, job):
    job.wait_for(lambda: job.report["state"] == "stopping", "the teardown")
    (sandbox.folder / "disk is back").touch()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("story", ["in_a_thread", pytest.param("in_a_process", marks=long)])
def test_a_fault_lets_an_async_save_finish(sandbox, story, backend):
    job = sandbox.start(*TWO, SAVES, story, backend)
    wait_until_writing(sandbox, job)
    (sandbox.folder / "raise").touch()
    let_the_save_finish(sandbox, job)
    job.finish(1)

    assert (sandbox.folder / "checkpoint/.metadata").exists(), job.log
    assert ([each["ranks"] for each in job.acted_on], "was cut" in job.stderr) == ([[1]], False)


@long
def test_a_stop_lets_a_save_finish_and_no_other_begin(sandbox):
    job = sandbox.start(*TWO, SAVES, "back_to_back", "gloo")
    wait_until_writing(sandbox, job)
    job.process.terminate()
    let_the_save_finish(sandbox, job)
    job.finish(128 + signal.SIGTERM)

    assert all((folder / ".metadata").exists() for folder in sandbox.folder.glob("checkpoint-*")), job.log
    assert "was cut" not in job.stderr


@long
def test_a_save_that_waits_for_a_stuck_rank_is_cut_at_once_and_named(sandbox):
    job = sandbox.run(*TWO, "--hang-timeout=2", SAVES, "without_rank_1", "gloo", status=1)

    [incident] = job.acted_on
    assert (incident["kind"], incident["ranks"], incident["cut_saves"]) == ("hang", [1], [0]), job.log
    assert "the save to checkpoint was cut, and may be incomplete: rank 0 waited" in incident["details"][-1]
    assert incident["details"][-1] in job.stderr


@long
def test_a_save_that_a_peers_death_fails_is_named(sandbox):
    job = sandbox.run(*TWO, SAVES, "with_a_peer_that_dies", "gloo", status=1)

    assert [(each["ranks"], each["cut_saves"]) for each in job.acted_on] == [([1], [0])], job.log
    assert "the save to checkpoint was cut, and may be incomplete: it raised an exception on rank 0" in job.stderr


@long
def test_our_process_group_outlives_a_save(sandbox):
    job = sandbox.start(*TWO, SAVES, "left_to_the_end", "gloo")
    job.wait_for_output("at the end", 2)
    (sandbox.folder / "disk is back").touch()
    job.finish()

    assert (sandbox.folder / "checkpoint/.metadata").exists(), job.log


@pytest.mark.parametrize("how", [["thread"], ["fork"], ["spawn"], ["fork", "handler"]], ids=" ".join)
def test_a_stop_waits_for_the_scripts_own_saver_and_not_for_idle_ones(sandbox, how):
    job = sandbox.start(f"--shutdown-timeout={NEVER}", sandbox.script(OWN_SAVER), *how)
    wait_until_writing(sandbox, job)
    job.process.terminate()
    job.wait_for_output("handled", how.count("handler"))
    let_the_save_finish(sandbox, job)
    job.finish(128 + signal.SIGTERM)

    assert ((sandbox.folder / "saved").exists(), "was cut" in job.stderr) == (True, False), job.log


def test_a_restart_waits_for_a_save(sandbox):
    job = sandbox.start(f"--shutdown-timeout={NEVER}", sandbox.script(OWN_SAVER), "thread")
    wait_until_writing(sandbox, job)
    assert sandbox.command("restart").returncode == 0
    job.wait_for(lambda: job.report["state"] == "stopping", "the teardown")
    assert [each["attempt"] for each in sandbox.json("status")] == [0]
    (sandbox.folder / "disk is back").touch()
    job.wait_for(lambda: job.report["attempt"] == 1, "the restart")

    assert "was cut" not in job.stderr


def test_a_process_that_saves_outlives_its_killed_worker(sandbox):
    job = sandbox.start(f"--shutdown-timeout={NEVER}", sandbox.script(OWN_SAVER), "fork")
    wait_until_writing(sandbox, job)
    (sandbox.folder / "die").touch()
    let_the_save_finish(sandbox, job)
    job.finish(1)

    assert ((sandbox.folder / "saved").exists(), "was cut" in job.stderr) == (True, False), job.log


@pytest.mark.parametrize("how", ["thread", "fork"])
def test_a_save_past_the_limit_is_named(sandbox, how):
    job = sandbox.start("--shutdown-timeout=0.5", sandbox.script(OWN_SAVER), how)
    wait_until_writing(sandbox, job)
    job.process.terminate()
    job.finish(128 + signal.SIGTERM)

    assert "a save was cut, and may be incomplete: rank 0 had not finished at script.py" in job.stderr
    assert "in save_weights. The limit is --shutdown-timeout (0.5 s)" in job.stderr


@pytest.mark.parametrize(("trigger", "cut"), [("die", [0]), ("disk is back", [])])
def test_a_death_cuts_only_a_save_that_has_not_returned(sandbox, trigger, cut):
    job = sandbox.start(sandbox.script(OWN_SAVER), "thread", "tell", *([] if cut else ["then die"]))
    wait_until_writing(sandbox, job)
    job.wait_for_output("seen")
    (sandbox.folder / "go on").touch()
    (sandbox.folder / trigger).touch()

    assert job.finish(1).acted_on[0]["cut_saves"] == cut, job.log
    assert ("rank 0 ended while saving" in job.stderr) == bool(cut)


@long
def test_a_companion_signals_its_launcher_after_the_save(sandbox):
    torchrun = [*TORCHRUN, "--standalone", sandbox.script(OWN_SAVER), "thread", "tell"]
    job = sandbox.agent(f"--shutdown-timeout={NEVER}", "--", *torchrun)
    wait_until_writing(sandbox, job)
    job.wait_for(lambda: job.report["state"] == "running", "the attempt")
    job.process.terminate()
    job.wait_for_output("awaited")
    (sandbox.folder / "disk is back").touch()
    job.finish(1)

    assert ((sandbox.folder / "saved").exists(), "was cut" in job.stderr) == (True, False), job.log
