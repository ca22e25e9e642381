"""Signals to the launcher, and what is left afterwards."""

import contextlib
import os
import pty
import select
import signal
import subprocess

import psutil
import pytest

from support.sandbox import NEVER, SUPERVISOR, wait_for

SAVES_ON_SIGNAL = """
import os, pathlib, signal, sys, time
def save(number, _):
    while not os.path.exists("disk is back"):
        os.write(1, b"saving\\n")
        time.sleep(0.1)
    pathlib.Path(f"saved-{os.environ['RANK']}").write_text(str(number))
    sys.exit(1)
for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT):
    signal.signal(number, save)
os.write(1, b"ready\\n")
time.sleep(3600)
"""
UNTIL_FINISH = """
os.write(1, b"ready\\n")
while not os.path.exists("finish"):
    time.sleep(0.05)
"""
FAMILY = """
import os, subprocess, sys, time, torch
class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 100
    def __getitem__(self, index):
        return index
batches = iter(torch.utils.data.DataLoader(Data(), num_workers=1, multiprocessing_context="fork"))
subprocess.run(["sh", "-c", "setsid sh -c 'trap \\"\\" TERM HUP; sleep 3600' &"])
os.write(1, b"ready\\n")
while not os.path.exists(f"end-{os.environ['TORCHELASTIC_RESTART_COUNT']}"):
    time.sleep(0.05)
os._exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
"""


def with_default_sighup(command):
    """The tests may themselves run under nohup."""
    return ["env", "--default-signal=HUP,INT,QUIT", *command]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT], ids=lambda n: n.name)
def test_a_stop_lets_workers_save_and_restarts_nothing(sandbox, number):
    flags = ["--nproc-per-node=2", "--max-restarts=3", f"--shutdown-timeout={NEVER}"]
    job = sandbox.start(*flags, sandbox.script(SAVES_ON_SIGNAL), command=with_default_sighup(SUPERVISOR))
    job.wait_for_output("ready", 2)

    job.process.send_signal(number)
    job.wait_for_output("saving", 6)
    (sandbox.folder / "disk is back").touch()
    job.finish(128 + number)

    assert [path.read_text() for path in sandbox.folder.glob("saved-*")] == [str(number.value)] * 2
    assert (job.report["state"], job.report["attempt"], job.report["incidents"]) == ("stopped", 0, [])
    assert job.stderr.endswith(f"was stopped by {number.name}\n")


def test_a_worker_that_takes_too_long_to_save_is_killed(sandbox):
    job = sandbox.start("--shutdown-timeout=1", sandbox.script(SAVES_ON_SIGNAL))
    job.wait_for_output("ready")
    job.process.terminate()

    assert "killing rank 0, still running after --shutdown-timeout (1 s)" in job.finish(143).stderr


def test_a_second_ctrl_c_does_not_wait(sandbox):
    job = sandbox.start(f"--shutdown-timeout={NEVER}", sandbox.script(SAVES_ON_SIGNAL))
    job.wait_for_output("ready")
    job.process.send_signal(signal.SIGINT)
    job.wait_for_output("saving")
    job.process.send_signal(signal.SIGINT)

    job.finish(130)
    assert list(sandbox.folder.glob("saved-*")) == []


def test_a_scheduler_that_signals_every_process_causes_no_incident(sandbox):
    job = sandbox.start("--nproc-per-node=2", "--max-restarts=3", sandbox.script("import os, time" + UNTIL_FINISH))
    job.wait_for_output("ready", 2)
    for process in reversed(job.processes()):
        with contextlib.suppress(psutil.NoSuchProcess):  # A reaper ends with its worker.
            process.terminate()

    assert (job.finish(143).report["incidents"], job.report["attempt"]) == ([], 0)


def test_a_stop_during_a_back_off_starts_nothing_more(sandbox):
    job = sandbox.start("--max-restarts=100", "--no-python", "false")
    job.wait_for(lambda: "the next starts in 4 s" in job.stderr, "a long back-off")
    job.process.terminate()

    assert job.finish(143).report["state"] == "stopped"
    assert job.report["incidents"][-1]["outcome"] == "not restarted: the job was stopped by SIGTERM"


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2], ids=lambda n: n.name)
def test_a_warning_reaches_the_workers_that_handle_it(sandbox, number):
    script = sandbox.script(
        "import os, signal, time\n"
        "if os.environ['RANK'] != '1':\n"
        f"    signal.signal({number.value}, lambda *_: os.write(1, b'warned\\n'))" + UNTIL_FINISH
    )
    job = sandbox.start("--nproc-per-node=3", f"--signals-to-handle=SIGTERM,{number.name}", script)
    job.wait_for_output("ready", 3)
    job.process.send_signal(number)
    job.wait_for_output("warned", 2)
    (sandbox.folder / "finish").touch()

    assert job.finish().stdout.count("warned") == 2
    assert f"{number.name} was not passed to rank 1: no handler is set" in job.stderr


def test_under_nohup_sighup_stays_ignored(sandbox):
    script = sandbox.script("import os, signal, time\nprint(signal.getsignal(signal.SIGHUP).name)" + UNTIL_FINISH)
    job = sandbox.start(script, command=["nohup", *SUPERVISOR])
    job.wait_for_output("ready")
    for process in job.processes():
        process.send_signal(signal.SIGHUP)
    assert sandbox.json("status")[0]["state"] == "running"
    (sandbox.folder / "finish").touch()

    assert job.finish().stdout.startswith("SIG_IGN")


def test_breakpoint_reads_the_terminal(sandbox):
    keyboard, terminal = pty.openpty()
    screen = bytearray()

    def shows(text):
        while select.select([keyboard], [], [], 0)[0]:
            screen.extend(os.read(keyboard, 4096))
        return text in screen

    script = sandbox.script("answer = 6\nbreakpoint()\nprint('went on')")
    streams = {"stdin": terminal, "stdout": terminal, "stderr": terminal}
    job = sandbox.start(script, command=["setsid", "--wait", "--ctty", *SUPERVISOR], **streams)
    job.wait_for(lambda: shows(b"(Pdb)"), "the prompt")
    os.write(keyboard, b"answer * 7\ncontinue\n")
    job.finish()

    assert shows(b"42")
    assert shows(b"went on")
    os.close(keyboard)
    os.close(terminal)


def test_no_process_outlives_its_attempt(sandbox):
    job = sandbox.start("--max-restarts=1", sandbox.script(FAMILY))
    job.wait_for_output("ready")
    first_attempt = [each for each in job.processes() if each.environ().get("TORCHELASTIC_RESTART_COUNT") == "0"]
    assert len(first_attempt) >= 4  # The reaper, the worker, its DataLoader worker and the orphan.

    (sandbox.folder / "end-0").touch()
    job.wait_for_output("ready", 2)
    assert [process for process in first_attempt if process.is_running()] == []
    (sandbox.folder / "end-1").touch()
    job.finish()


def test_no_process_outlives_a_sigkill_to_the_launchers_process_group(sandbox):
    job = sandbox.start(sandbox.script(FAMILY), start_new_session=True)
    job.wait_for_output("ready")
    assert len(job.processes()) >= 7

    os.killpg(job.process.pid, signal.SIGKILL)
    wait_for(lambda: not job.processes(), "every process to end", job.processes)
    assert sandbox.json("status") == []
    assert "last seen" in sandbox.command("incidents").stdout


def test_a_blocked_stderr_does_not_stop_supervision(sandbox):
    source, sink = os.pipe()
    os.set_blocking(sink, False)
    with pytest.raises(BlockingIOError):
        while True:
            os.write(sink, b"." * 4096)
    os.set_blocking(sink, True)
    script = sandbox.script(
        "import os\nif os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n    raise ValueError('unheard')"
    )

    job = sandbox.run("--max-restarts=1", script, stderr=sink)
    assert "raised ValueError: unheard" in job.acted_on[0]["summary"]
    os.close(source)
    os.close(sink)


def test_a_closed_stderr_and_stdout_do_not_stop_supervision(sandbox):
    flags = ["--max-restarts=1", "--tee=3", "--log-dir=logs", "--no-python"]
    script = "echo hello; exit $((1 - TORCHELASTIC_RESTART_COUNT))"
    job = sandbox.start(*flags, "sh", "-c", script, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    job.process.stdout.close()
    job.process.stderr.close()

    assert job.finish().report["attempt"] == 1
