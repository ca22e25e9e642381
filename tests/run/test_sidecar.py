"""The sidecar. The first test plays the pods of the shipped manifest, with a process for each container."""

import functools
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from nccl_supervisor.ncclext.shared import presence
from support.nodes import verdicts, wait_until_training
from support.ports import reserved_port
from support.sandbox import BACKENDS, NEVER, REPOSITORY, SCRIPTS, wait_for
from support.sidecars import WAITS, is_running, worker

pytestmark = pytest.mark.long

OWN_PIDS = ["unshare", "--pid", "--fork", "--mount-proc", "--kill-child", *["--map-root-user"] * (os.getuid() != 0)]
JOB = next(yaml.safe_load_all((REPOSITORY / "deploy/kubernetes/sidecar/job.yaml").read_text()))["spec"]
IDLE = {"NCCL_SUPERVISOR_HANG_TIMEOUT": "2", "NCCL_SUPERVISOR_BUSY_TIMEOUT": NEVER}


@functools.cache
def has_pid_namespaces():
    return subprocess.run(["env", *OWN_PIDS, "true"], capture_output=True).returncode == 0


@pytest.fixture
def volumes(sandbox):
    """Its path is short enough for a socket, and it is removed only once the sandbox's processes have ended."""
    folder = Path(sandbox.env["NCCL_SUPERVISOR_RUNTIME_DIR"]) / "pods"
    folder.mkdir()
    return folder


class Pod:
    """Only what names the cluster is replaced: addresses, mount points, the GPUs and the script."""

    def __init__(self, sandbox, folder, names):
        self._sandbox, self._folder, self._names = sandbox, folder, names
        spec = JOB["template"]["spec"]
        self._containers = {each["name"]: each for each in spec["initContainers"] + spec["containers"]}
        for volume in spec["volumes"]:
            (folder / volume["name"]).mkdir(parents=True)
            (folder / volume["name"]).chmod(0o777)

    def start(self, name, prefix=(), backend="gloo"):
        container = self._containers[name]
        mounts = {each["mountPath"]: str(self._folder / each["name"]) for each in container["volumeMounts"]}

        def localised(text):
            for pattern, replacement in self._names.items():
                text = re.sub(pattern, replacement, text)
            path = text.removeprefix("--keep-dir=")
            return next((text.replace(at, to, 1) for at, to in mounts.items() if path.startswith(at)), text)

        env = {each["name"]: localised(each.get("value", "from-the-cluster")) for each in container.get("env", [])}
        env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        env["PET_LOCAL_ADDR"] = f"127.0.0.{int(self._folder.name) + 1}"  # The pod's own address.
        command = [*map(localised, container["command"]), *["-", backend] * (name == "trainer")]
        return self._sandbox.spawn(*prefix, *command, env=IDLE | env)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("shares_pids", [True, False], ids=["shared_pids", "separate_pids"])
def test_the_pods_of_the_manifest(sandbox, volumes, shares_pids, backend):
    if not (shares_pids or has_pid_namespaces()):
        pytest.skip("needs `unshare` and the right to make a pid namespace")
    daemon = sandbox.serve(env={"NCCL_SUPERVISOR_TOKEN": "from-the-cluster"})
    names = {
        "nccl-supervisor:29450": daemon.address,
        "(?<=--rdzv-endpoint=).*": f"127.0.0.1:{reserved_port()}",
        "(?<=--nproc-per-node=).*": "1",
        "^train.py$": str(SCRIPTS / "resumable.py"),
    }
    pods = [Pod(sandbox, volumes / str(index), names) for index in range(JOB["completions"])]
    for pod in pods:
        pod.start("export").finish()
    trainers = [pod.start("trainer", [] if shares_pids else OWN_PIDS, backend) for pod in pods]
    wait_until_training(trainers)

    def watched(sidecar):
        return sidecar.report_path.exists() and {rank["state"] for rank in sidecar.report["ranks"]} == {"running"}

    sidecars = [pod.start("sidecar") for pod in pods]  # After the workers.
    sidecars[0].wait_for(lambda: all(map(watched, sidecars)), "the sidecars to watch")
    before = sidecars[0].report
    sidecars[0].process.kill()
    sidecars[1].process.terminate()
    sidecars[0].process.wait()
    sidecars[1].finish(128 + signal.SIGTERM)
    sidecars = [pod.start("sidecar") for pod in pods]
    sidecars[0].wait_for(lambda: all(map(watched, sidecars)), "the new sidecars to watch")
    assert (sidecars[0].report["id"], sidecars[0].report["attempt"]) == (before["id"], 0)

    (sandbox.folder / "stick-1").touch()
    wait_until_training(trainers, 1)
    (sandbox.folder / "finish").touch()
    for trainer, sidecar in zip(trainers, sidecars, strict=True):
        assert "weights right: True" in trainer.finish().stdout, trainer.log
        sidecar.wait_for(lambda sidecar=sidecar: "has ended" in sidecar.stderr or "succeeded" in sidecar.stderr, "end")
        sidecar.process.terminate()
        assert verdicts(sidecar.finish(128 + signal.SIGTERM)) == [("hang", [1])], sidecar.log
        assert sidecar.acted_on[0]["aborted"] == (2 if backend == "nccl" else 0), sidecar.log
        assert "rank 1 is idle at resumable.py" in sidecar.stderr
        assert ("cannot see the workers' processes" in sidecar.stderr) != shares_pids


def test_it_can_end_with_the_trainer_however_that_ends(sandbox, volumes):
    sidecar = sandbox.agent(f"--socket={volumes}/s", "--exit-with-trainer")
    trainer = worker(sandbox, volumes, WAITS + "os._exit(3)")
    sidecar.wait_for(lambda: is_running(sidecar), "the worker")
    assert "another agent listens" in sandbox.command("agent", f"--socket={volumes}/s").stderr
    assert "a sidecar cannot stop" in sandbox.command("stop").stderr
    assert (volumes / "s").stat().st_mode & 0o777 == 0o600
    (sandbox.folder / "go").touch()

    trainer.finish(3)
    assert "exited with status 3" in sidecar.finish(0).acted_on[0]["summary"]
    assert sidecar.report["state"] == "failed"


def test_each_trainer_that_comes_is_a_job_of_its_own(sandbox, volumes):
    sidecar, ids = sandbox.agent(f"--socket={volumes}/s"), set()
    for number in (1, 2):
        trainer = worker(sandbox, volumes, WAITS + "os.unlink('go')")
        sidecar.wait_for(lambda: is_running(sidecar), "the worker")
        ids.add(sidecar.report["id"])
        (sandbox.folder / "go").touch()
        trainer.finish()
        sidecar.wait_for(lambda number=number: sidecar.stderr.count("succeeded") == number, "the job's end")

    sidecar.process.terminate()
    sidecar.finish(128 + signal.SIGTERM)
    assert (len(ids), (volumes / "s.state").exists()) == (2, False)


def test_with_its_own_supervisor_a_new_sidecar_keeps_the_jobs_past(sandbox, volumes):
    first = sandbox.agent(f"--socket={volumes}/s")
    holder = worker(sandbox, volumes, "import time; print('up'); time.sleep(3600)")
    first.wait_for(lambda: is_running(first), "the worker")
    next_one = worker(sandbox, volumes, WAITS)
    next_one.wait_for_output("up")
    os.kill(first.report["ranks"][0]["pid"], signal.SIGKILL)
    first.wait_for(lambda: is_running(first) and first.report["attempt"] == 1, "the next attempt")
    holder.finish(-signal.SIGKILL)
    first.process.terminate()
    first.finish(128 + signal.SIGTERM)

    second = sandbox.agent(f"--socket={volumes}/s", "--exit-with-trainer")
    second.wait_for(lambda: is_running(second), "the worker")
    (sandbox.folder / "go").touch()
    assert verdicts(second.finish()) == [("crash", [0])]
    assert (second.report["id"], second.report["attempt"], second.report["state"]) == (
        first.report["id"],
        1,
        "succeeded",
    )


def test_a_job_that_ended_while_no_sidecar_watched_is_not_called_a_success(sandbox, volumes):
    first = sandbox.agent(f"--socket={volumes}/s")
    trainer = worker(sandbox, volumes, WAITS + "os._exit(3)")
    first.wait_for(lambda: is_running(first), "the worker")
    first.process.terminate()
    first.finish(128 + signal.SIGTERM)
    (sandbox.folder / "go").touch()
    trainer.finish(3)

    report = sandbox.agent(f"--socket={volumes}/s", "--exit-with-trainer").finish().report
    assert (report["state"], report["ending"]) == ("stopped", "has ended: its status is unknown")


def test_the_wrappers_command_counts_as_the_trainer_before_it_imports_torch(sandbox, volumes):
    sandbox.command("export", volumes)
    socket = str(volumes / "s")
    waits = "echo up; until [ -e go ]; do sleep 0.05; done"
    trainer = sandbox.spawn(volumes / "with-ncclext", "sh", "-c", waits, env={"NCCL_SUPERVISOR_SOCKET": socket})
    trainer.wait_for_output("up")
    assert presence.is_present(socket)
    (sandbox.folder / "go").touch()
    trainer.finish()

    assert (os.path.exists(presence.path(socket)), presence.is_present(socket)) == (True, False)


def test_behind_its_exit_reporter_a_worker_signals_its_group_and_its_parent_as_before(sandbox, volumes):
    script = (
        "import os, signal\n"
        "signal.signal(signal.SIGUSR1, lambda *_: print('group'))\n"
        "os.killpg(os.getpid(), signal.SIGUSR1)\n"
        "os.kill(os.getppid(), signal.SIGUSR2)\n"
        "signal.sigwait({signal.SIGTERM})\n"
    )
    launcher = (
        "import os, signal, subprocess, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGUSR2, signal.SIGTERM})\n"
        "worker = subprocess.Popen(sys.argv[1:], start_new_session=True)\n"
        "signal.sigwait({signal.SIGUSR2})\n"
        "os.killpg(worker.pid, signal.SIGTERM)\n"
        "sys.exit(worker.wait())\n"
    )

    assert worker(sandbox, volumes, script, [sys.executable, "-S", "-c", launcher]).finish().stdout == "group\n"


def test_a_worker_needs_no_sidecar(sandbox, volumes):
    assert worker(sandbox, volumes, "raise SystemExit(5)").finish(5).stderr == ""


def test_a_pid_of_another_namespace_is_never_signalled(sandbox, volumes):
    """The worker is given the very pid that an innocent process has where the sidecar runs."""
    if not has_pid_namespaces():
        pytest.skip("needs `unshare` and the right to make a pid namespace")
    innocent = sandbox.spawn("sleep", "3600")
    last_pid = f'echo {innocent.process.pid - 2} > /proc/sys/kernel/ns_last_pid && setsid "$@"; exit'
    sidecar = sandbox.agent(f"--socket={volumes}/s")
    fails = "import atexit, time; atexit.register(time.sleep, 3600); raise ValueError"
    trainer = worker(sandbox, volumes, WAITS + fails, [*OWN_PIDS, "sh", "-c", last_pid, "sh"])
    sidecar.wait_for(lambda: is_running(sidecar), "the worker")
    assert sidecar.report["ranks"][0]["pid"] == innocent.process.pid
    (sandbox.folder / "go").touch()

    wait_for(lambda: trainer.process.poll() is not None, "the worker to end itself", lambda: sidecar.log)
    assert (trainer.process.returncode, innocent.process.poll()) == (128 + signal.SIGKILL, None)
