"""`supervisor agent -- COMMAND`, with the real launchers."""

import os
import pty
import signal
import sys
from pathlib import Path

import psutil
import pytest

from support.nodes import finish_with_the_right_weights, verdicts, wait_until_training
from support.ports import reserved_port
from support.sandbox import BACKENDS, NEVER, SCRIPTS, SUPERVISOR, TORCHRUN, wait_for

pytestmark = pytest.mark.long

IDLE = ["--hang-timeout=2", f"--busy-timeout={NEVER}"]
TWO_RANKS = [*TORCHRUN, "--standalone", "--nproc-per-node=2"]


def wait_until_watched(job, attempt=0):
    def watched():
        return job.report_path.exists() and (job.report["state"], job.report["attempt"]) == ("running", attempt)

    job.wait_for(watched, f"attempt {attempt}")


@pytest.mark.parametrize("backend", BACKENDS)
def test_two_nodes_under_torchrun_recover_from_a_kill_and_a_hang(sandbox, backend):
    meeting = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{reserved_port()}", "--rdzv-id=llama"]
    torchrun = [*TORCHRUN, *meeting, "--local-addr=127.0.0.1", "--max-restarts=2"]
    ours = [*IDLE, f"--supervisor=127.0.0.1:{reserved_port()}"]
    nodes = [sandbox.agent(*ours, "--", *torchrun, SCRIPTS / "resumable.py", "-", backend) for _ in range(2)]
    for attempt, fault in enumerate(["kill-0", "stick-1"]):
        wait_until_training(nodes, attempt)
        (sandbox.folder / fault).touch()
    wait_until_training(nodes, 2)
    finish_with_the_right_weights(sandbox, nodes)

    for node in nodes:
        assert verdicts(node) == [("crash", [0]), ("hang", [1])], node.log
        assert "was killed by SIGKILL" in node.acted_on[0]["summary"]
        assert (node.report["job"], node.report["attempt"], node.report["escorted"]) == ("llama", 2, True)
        assert [incident["action"] for incident in node.acted_on] == ["restart", "restart"]


def test_torchrun_does_not_end_the_victims_before_they_have_spoken(sandbox):
    """Gloo aborts innocent rank 0. The proof is in the last words of the others."""
    job = sandbox.agent(
        "--", *TORCHRUN, "--standalone", "--nproc-per-node=3", SCRIPTS / "faults.py", "wrong_size", "gloo"
    )

    assert verdicts(job.finish(1)) == [("mismatch", [1])], job.log
    assert (job.acted_on[0]["action"], job.report["state"], job.report["exit_status"]) == ("fail", "failed", 1)


def test_a_hang_in_shutdown_is_not_trained_again(sandbox):
    script = sandbox.script(
        "import atexit, time\n"
        "from nccl_supervisor.ncclext.runtime.current import monitor\n"
        "while not monitor.end.root_frame:\n"  # Only a script that outlasts one poll is known to have returned.
        "    time.sleep(0.01)\n"
        "print('trained')\n"
        "atexit.register(time.sleep, 3600)\n"
    )
    job = sandbox.agent(*IDLE, "--", *TWO_RANKS, "--max-restarts=1", script).finish(0)

    assert job.stdout.count("trained") == 2
    assert [(each["kind"], each["action"]) for each in job.acted_on] == [("hang", "none")]


def test_a_stop_is_no_fault_and_a_long_save_is_left_to_torchrun(sandbox):
    script = sandbox.script(
        "import os, signal, sys, time\n"
        "def save(*_):\n"
        "    while os.environ['RANK'] == '0' and not os.path.exists('disk is back'):\n"
        "        time.sleep(0.05)\n"
        "    print('saved')\n"
        "    sys.exit(143)\n"
        "signal.signal(signal.SIGTERM, save)\n"
        "print('up')\n"
        "time.sleep(3600)\n"
    )
    job = sandbox.agent("--shutdown-timeout=0", "--", *TWO_RANKS, script)
    job.wait_for_output("up", 2)
    wait_until_watched(job)
    job.process.terminate()
    job.wait_for(lambda: job.report["state"] == "stopping", "the stop")
    (sandbox.folder / "disk is back").touch()

    assert job.finish(1).stdout.count("saved") == 2  # torchrun's own status after SIGTERM is 1.
    assert (job.report["state"], job.acted_on) == ("stopped", [])


def test_training_goes_on_when_the_companion_dies(sandbox):
    script = sandbox.script(
        "import os, time\nprint('up')\nwhile not os.path.exists('go'):\n    time.sleep(0.05)\nprint('finished')\n"
    )
    job = sandbox.agent("--", *TWO_RANKS, script)
    job.wait_for_output("up", 2)
    wait_until_watched(job)
    job.process.kill()
    job.process.wait()
    (sandbox.folder / "go").touch()

    wait_for(lambda: not job.processes(), "torchrun's end", lambda: job.log)
    assert job.stdout.count("finished") == 2
    assert "Traceback" not in job.stderr


def test_ctrl_c_at_a_terminal_reaches_the_command_once(sandbox):
    counts = sandbox.script(
        "import signal, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGUSR1})\n"
        "print('up', flush=True)\n"
        "while (got := signal.sigwaitinfo({signal.SIGINT, signal.SIGUSR1})).si_signo == signal.SIGINT:\n"
        "    print('interrupted by', got.si_pid, flush=True)\n"
    )
    keyboard, terminal = pty.openpty()
    job = sandbox.spawn("setsid", "--ctty", *SUPERVISOR, "agent", "--", sys.executable, counts, stdin=terminal)
    job.wait_for_output("up")
    os.write(keyboard, b"\x03")
    job.wait_for_output(f"interrupted by {job.process.pid}")
    job.process.send_signal(signal.SIGUSR1)

    assert job.finish().stdout.count("interrupted") == 1
    os.close(keyboard)
    os.close(terminal)


def test_static_nodes_whose_daemon_is_replaced_and_then_names_a_crash(sandbox):
    script = sandbox.script(
        "import os, time\n"
        "while not os.path.exists('go') or os.environ['RANK'] == '0':\n"
        "    time.sleep(0.05)\n"
        "raise ValueError('bad batch')\n"
    )
    daemon = sandbox.serve()
    ours = [f"--supervisor={daemon.address}", "--job=llama", "--"]
    torchrun = [*TORCHRUN, "--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={reserved_port()}"]
    nodes = [sandbox.agent(*ours, *torchrun, f"--node-rank={rank}", script) for rank in range(2)]
    wait_until_watched(nodes[0])
    before = nodes[0].report
    daemon.process.kill()
    for node in nodes:
        node.wait_for(lambda node=node: "training goes on" in node.stderr, "word of the outage")
    sandbox.serve(port=daemon.port)
    for node in nodes:
        node.wait_for(lambda node=node: "answers again" in node.stderr, "the new daemon")
    (sandbox.folder / "go").touch()

    for node in nodes:
        assert (verdicts(node.finish(1)), node.report["id"]) == ([("crash", [1])], before["id"]), node.log


def test_accelerate(sandbox):
    script = sandbox.script("import os, time\nassert os.environ['RANK'] == '0', 'bad batch'\ntime.sleep(3600)\n")
    launch = [Path(sys.executable).with_name("accelerate"), "launch", "--multi_gpu", "--num_processes=2"]
    job = sandbox.agent("--", *launch, f"--main_process_port={reserved_port()}", script).finish(1)

    assert verdicts(job) == [("crash", [1])], job.log
    assert "raised AssertionError: bad batch" in job.acted_on[0]["summary"]


@pytest.mark.parametrize(
    ("method", "fault", "kind", "words"),
    [
        ("spawn", "raises", "crash", 'in train: raise ValueError("bad batch")'),
        ("fork", "killed", "crash", "supervisor: attempt 0: crash: rank 1"),
        ("fork", "stuck", "hang", "rank 1 is idle at spawns.py"),
    ],
)
def test_a_script_that_spawns_its_ranks(sandbox, method, fault, kind, words):
    job = sandbox.agent(*IDLE, "--", sys.executable, SCRIPTS / "spawns.py", method, fault)
    wait_until_watched(job)
    (sandbox.folder / "go").touch()
    job.wait_for(lambda: job.process.poll() is not None, "the end")

    assert verdicts(job) == [(kind, [1])], job.log
    assert (job.process.returncode, words in job.stderr) == (1, True), job.log


def test_a_sweep_whose_rank_0_has_loaders_and_outlives_its_peers_is_left_alone(sandbox):
    job = sandbox.agent(*IDLE, "--", sys.executable, SCRIPTS / "sweep.py")
    for attempt in (0, 1):
        wait_until_watched(job, attempt)
        pids = [rank["pid"] for rank in job.report["ranks"]]
        job.wait_for_output("trial", 2 * attempt + 2)
        assert {f"trial {attempt} in {pid}" for pid in pids} <= set(job.stdout.splitlines()), job.log
        (sandbox.folder / f"go-{attempt}").touch()

    assert job.finish(0).acted_on == []


def test_a_shell_script_that_dies_of_a_stop_leaves_nothing_training(sandbox):
    job = sandbox.agent("--", "sh", "-c", "sleep 3600 & echo up; wait")
    job.wait_for_output("up")
    job.process.terminate()

    wait_for(lambda: not job.processes(), "every process to end")
    job.finish(128 + signal.SIGTERM)


def test_the_command_inherits_our_descriptors(sandbox):
    job = sandbox.spawn("bash", "-c", 'exec "$@" <(echo given)', "-", *SUPERVISOR, "agent", "--", "cat")

    assert job.finish().stdout == "given\n"


def test_lightning(sandbox):
    job = sandbox.agent(*IDLE, "--", sys.executable, SCRIPTS / "lit.py").finish(128 + signal.SIGKILL)

    assert verdicts(job) == [("hang", [1])], job.log
    assert "in training_step: threading.Event().wait()" in job.stderr


@pytest.mark.parametrize(("command", "status"), [("exit 0", 0), ("exit 7", 7), ("kill -SEGV $$", 139)])
def test_the_exit_status_passes_through(sandbox, command, status):
    job = sandbox.agent("--", "sh", "-c", command).finish(status)

    assert (job.report["state"], job.report["exit_status"]) == ("failed" if status else "succeeded", status)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGHUP", "SIGUSR1", "operator"])
def test_signals_pass_through(sandbox, name):
    number = signal.Signals.__members__.get(name, signal.SIGTERM)
    script = (
        f"import signal, sys, time; signal.signal({number}, lambda *_: sys.exit(42)); print('up'); time.sleep(3600)"
    )
    job = sandbox.agent("--", sys.executable, "-uc", script)
    job.wait_for_output("up")
    if name == "operator":
        job.wait_for(lambda: sandbox.command("stop").returncode == 0, "the job to be known")
    else:
        job.process.send_signal(number)

    job.finish(42)


def test_the_command_gets_our_settings_unless_the_user_has_others(sandbox):
    env = {"TORCH_NCCL_ENABLE_TIMING": "0", "NCCL_SUPERVISOR_TOKEN": "secret"}
    seen = dict(
        line.split("=", 1) for line in sandbox.agent("--", "env", "-0", env=env).finish().stdout.split("\0")[:-1]
    )

    names = ["TORCH_NCCL_ASYNC_ERROR_HANDLING", "TORCH_NCCL_ENABLE_TIMING", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"]
    assert [seen.get(name) for name in [*names, "NCCL_SUPERVISOR_TOKEN"]] == ["3", "0", "1", None]


def test_a_supervisor_that_refuses_us_stops_nothing(sandbox):
    daemon = sandbox.serve()
    waits = "until [ -e go ]; do sleep 0.05; done"
    flags = [f"--supervisor={daemon.address}", "--job=llama"]
    job = sandbox.agent(*flags, "--", "sh", "-c", waits, env={"NCCL_SUPERVISOR_TOKEN": "another"})
    job.wait_for(lambda: "it has another token" in job.stderr, "the warning")
    assert psutil.Process(job.process.pid).children()
    (sandbox.folder / "go").touch()

    job.finish(0)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--", "no-such-launcher"], "cannot run no-such-launcher: no such program"),
        (["--supervisor=127.0.0.1:1", "--", "true"], "Give them all the same --job"),
        ([f"--socket=/tmp/{'x' * 120}"], "too long for a socket"),
        (["--socket=script.py"], "it exists and is no socket"),
    ],
)
def test_bad_input(sandbox, arguments, words):
    script = sandbox.script("kept")
    result = sandbox.command("agent", *arguments)

    assert (result.returncode, words in result.stderr, script.read_text()) == (2, True, "kept"), result.stderr
