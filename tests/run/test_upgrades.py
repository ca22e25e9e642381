"""Each release, as git has it, together with today's code: agents, daemons, sidecars and what they store."""

import functools
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.nodes import TRAINING, finish_with_the_right_weights, verdicts, wait_until_training
from support.sandbox import REPOSITORY, python_path
from support.sidecars import WAITS, is_running, worker

pytestmark = pytest.mark.long


@pytest.fixture(params=["d8e71ee", "9b1efff", "5a9d84b", "d550edb", "3d9a976", "16548cd"])
def released(request, sandbox, tmp_path_factory):
    """The environment in which our commands are that release's."""
    archive = subprocess.run(["sh", "-c", f"git archive {request.param}"], cwd=REPOSITORY, capture_output=True)
    if archive.returncode:
        pytest.skip(f"needs commit {request.param} in the git history")
    folder = tmp_path_factory.mktemp(request.param)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    env = {"PYTHONPATH": python_path(folder / "src")}
    where = sandbox.spawn(sys.executable, "-c", "import nccl_supervisor; print(nccl_supervisor.__file__)", env=env)
    assert where.finish().stdout.startswith(str(folder))
    return env


def test_a_job_goes_on_through_an_upgrade_of_its_daemon_and_back(sandbox, released):
    serve = functools.partial(sandbox.serve, "--state-dir=daemon")
    daemon = serve(env=released)
    remote = f"--supervisor={daemon.address}"
    flags = [remote, "--job=llama", "--nnodes=2", "--max-restarts=3", "--hang-timeout=3", *TRAINING]
    nodes = [sandbox.start(*flags, env=released), sandbox.start(*flags)]
    wait_until_training(nodes)

    for attempt, (env, fault) in enumerate([(None, "stick-1"), (None, "kill-0"), (released, "kill-1")], 1):
        daemon.process.terminate()
        daemon.process.wait()
        daemon = serve(port=daemon.port, env=env)
        daemon.wait_for(lambda: "running" in [job["state"] for job in sandbox.json("status", remote)], "the takeover")
        (sandbox.folder / fault).touch()
        wait_until_training(nodes, attempt)

    finish_with_the_right_weights(sandbox, nodes)
    for node in nodes:
        assert (verdicts(node), node.report["restarts"]) == ([("hang", [1]), ("crash", [0]), ("crash", [1])], 3)


def test_a_sidecar_takes_over_from_the_state_file_of_a_release(sandbox, released):
    folder = Path(sandbox.env["NCCL_SUPERVISOR_RUNTIME_DIR"])
    old = sandbox.agent(f"--socket={folder}/s", env=released)
    trainer = worker(sandbox, folder, WAITS + "os._exit(3)")
    old.wait_for(lambda: is_running(old), "the worker")
    old.process.terminate()
    old.finish(128 + signal.SIGTERM)

    new = sandbox.agent(f"--socket={folder}/s", "--exit-with-trainer")
    new.wait_for(lambda: is_running(new), "the worker")
    (sandbox.folder / "go").touch()
    trainer.finish(3)
    assert (verdicts(new.finish()), new.report["id"]) == ([("crash", [0])], old.report["id"])


@pytest.mark.parametrize("released", ["16548cd"], indirect=True)
def test_the_logs_of_a_release_are_found_by_the_name_of_its_script(sandbox, released):
    script = sandbox.script("print('last words')\nraise ValueError('bad batch')", "night.py")
    sandbox.run("--job=llama", "--tee=3", "--log-dir=logs", script, env=released, status=1)

    assert "last words" in sandbox.command("logs", "night").stdout
