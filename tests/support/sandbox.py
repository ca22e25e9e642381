"""Runs the real `supervisor` command, with folders of its own so that no test sees another's jobs."""

import contextlib
import importlib.metadata
import json
import os
import re
import subprocess
import sys
import time
import uuid
from pathlib import Path

import psutil
import pytest

from support.ports import reserved_port

SCRIPTS = Path(__file__).parents[1] / "scripts"
REPOSITORY = Path(__file__).parents[2]
SUPERVISOR = [sys.executable, "-m", "nccl_supervisor"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TORCH_VERSION = tuple(map(int, importlib.metadata.version("torch").split(".")[:2]))
BACKENDS = ["gloo", pytest.param("nccl", marks=pytest.mark.gpu)]
# Only a broken test ever waits this long.
DEADLINE_S = 150
NEVER = "1h"


def python_path(folder):
    """With the folder in front. What is there already may hold our package, or another torch."""
    return os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))


def wait_for(condition, what, context=str):
    deadline = time.monotonic() + DEADLINE_S
    while True:
        asked_at = time.monotonic()
        if result := condition():
            return result
        if asked_at > deadline:
            pytest.fail(f"gave up waiting for {what}\n{context()}")
        time.sleep(min(0.05 + time.monotonic() - asked_at, 1))  # Some conditions run a command, and would take a core.


class Launcher:
    """A `supervisor run` that is under way or has ended."""

    def __init__(self, sandbox, command, env, popen):
        self._tag = uuid.uuid4().hex
        self._folder = sandbox.folder / f"launcher-{len(sandbox.launchers)}"
        self._folder.mkdir()
        self.report_path = self._folder / "report.json"
        env = {**sandbox.env, "TEST_LAUNCHER": self._tag, "NCCL_SUPERVISOR_REPORT": str(self.report_path), **env}
        with open(self._folder / "stdout", "w") as stdout, open(self._folder / "stderr", "w") as stderr:
            streams = {"stdin": subprocess.DEVNULL, "stdout": stdout, "stderr": stderr}
            self.process = subprocess.Popen(command, env=env, cwd=sandbox.folder, **streams | popen)

    @property
    def stdout(self):
        return (self._folder / "stdout").read_text(errors="replace")

    @property
    def stderr(self):
        return (self._folder / "stderr").read_text(errors="replace")

    @property
    def log(self):
        return f"--- stdout\n{self.stdout[-3000:]}\n--- stderr\n{self.stderr[-12000:]}"

    @property
    def report(self):
        return json.loads(self.report_path.read_text())

    @property
    def acted_on(self):
        """Without the reports that a busy machine, or a script that waits for its test, may bring about."""
        passing = [("straggler", "none"), ("slowdown", "none"), ("stall", "none")]
        return [each for each in self.report["incidents"] if (each["kind"], each["action"]) not in passing]

    def wait_for(self, condition, what):
        def holds():
            ended = self.process.poll() is not None
            result = condition()
            assert result or not ended, f"the job ended while the test waited for {what}\n{self.log}"
            return result

        return wait_for(holds, what, lambda: self.log)

    def wait_for_output(self, text, count=1):
        self.wait_for(lambda: self.stdout.count(text) >= count, f"{count} of {text!r}")

    def finish(self, status=0):
        """Waits for the end, and checks its status and that no process is left."""
        wait_for(lambda: self.process.poll() is not None, "the job's end", lambda: self.log)
        assert self.process.returncode == status, self.log
        assert self.processes() == [], self.log
        assert "a bug in the supervisor" not in self.stderr, self.log
        return self

    def processes(self):
        """Those that this launcher started, wherever they have gone since."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error, OSError):
                if process.environ().get("TEST_LAUNCHER") == self._tag:
                    found.append(process)
        return found


class Sandbox:
    def __init__(self, folder, runtime_folder):
        self.folder = folder
        self.launchers = []
        dropped = ("PET_", "NCCL_SUPERVISOR_", "TORCH_NCCL_", "OMP_NUM_THREADS", "PYTEST_", "FORCE_COLOR", "PYTHONDONT")
        self.env = {name: value for name, value in os.environ.items() if not name.startswith(dropped)}
        self.env["GLOO_SOCKET_IFNAME"] = "lo"
        self.env["NCCL_SUPERVISOR_RUNTIME_DIR"] = str(runtime_folder)
        self.env["NCCL_SUPERVISOR_STANDBY"] = "off"  # They would double the imports, which take most of the time.
        self.env["XDG_CONFIG_HOME"] = str(folder / "config")
        self.env["NCCL_SUPERVISOR_STATE_DIR"] = str(folder / "state")

    def start(self, *arguments, env=None, command=SUPERVISOR, **popen):
        return self.spawn(*command, "run", *arguments, env=env, **popen)

    def agent(self, *arguments, **options):
        return self.spawn(*SUPERVISOR, "agent", *arguments, **options)

    def spawn(self, *command, env=None, **popen):
        self.launchers.append(Launcher(self, list(map(str, command)), env or {}, popen))
        return self.launchers[-1]

    def serve(self, *arguments, port=None, env=None, host="127.0.0.1"):
        command = [*SUPERVISOR, "serve", f"--listen={host}:{port or reserved_port()}", *map(str, arguments)]
        self.launchers.append(daemon := Launcher(self, command, env or {}, {}))
        found = daemon.wait_for(lambda: re.search(r"listening on (\S+:(\d+))", daemon.stderr), "the daemon to listen")
        daemon.address, daemon.port = found[1], int(found[2])
        return daemon

    def run(self, *arguments, status=0, **options):
        return self.start(*arguments, **options).finish(status)

    def command(self, *arguments, env=None):
        command = [*SUPERVISOR, *map(str, arguments)]
        options = {"cwd": self.folder, "capture_output": True, "text": True, "timeout": DEADLINE_S}
        return subprocess.run(command, env=self.env | (env or {}), **options)

    def json(self, *arguments):
        result = self.command(*arguments, "--json")
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)["jobs"]

    def script(self, text, name="script.py"):
        (self.folder / name).write_text(text)
        return self.folder / name

    def close(self):
        for launcher in self.launchers:
            while left := launcher.processes():  # One may have been starting another.
                for process in left:
                    with contextlib.suppress(psutil.Error):
                        process.kill()
            launcher.process.wait()
