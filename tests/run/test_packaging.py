"""The built package, away from the checkout."""

import re
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import psutil

from support.sandbox import REPOSITORY

JOB = """
import os, sys, torch.distributed as dist
print(sys.modules["nccl_supervisor"].__file__)
dist.init_process_group("gloo")
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    raise ValueError("first try")
dist.destroy_process_group()
"""


def test_a_wheel_built_from_the_sdist_runs_a_job(sandbox):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", sandbox.folder, REPOSITORY]
    subprocess.run(build, check=True, capture_output=True)
    [wheel] = sandbox.folder.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"nccl_supervisor", "nccl_supervisor.pth"}
    assert "nccl_supervisor/supervisor/view/web/static/index.html" in names

    home = sandbox.folder / "venv"
    venv.create(home, symlinks=True)
    install = [
        sys.executable,
        "-m",
        "pip",
        "--python",
        home / "bin/python",
        "install",
        "--no-deps",
        "--no-index",
        wheel,
    ]
    subprocess.run(install, check=True, capture_output=True)
    # Our dependencies come from the tests' own environment. A plain path leaves out its editable install.
    [site] = home.glob("lib/*/site-packages")
    (site / "dependencies.pth").write_text(str(Path(psutil.__file__).parents[1]))
    job = sandbox.run(
        "--max-restarts=1", sandbox.script(JOB), command=[home / "bin/supervisor"], env={"PYTHONPATH": ""}
    )

    loaded = {Path(line) for line in job.stdout.splitlines() if line.endswith(".py")}  # Gloo 2.9 prints too.
    assert loaded == {site / "nccl_supervisor/__init__.py"}
    assert "raised ValueError: first try" in job.acted_on[0]["summary"]

    # The .pth file loads ncclext into a Python that we have not started, and only on request.
    loaded = [home / "bin/python", "-c", "import sys; print('nccl_supervisor.ncclext.start' in sys.modules)"]
    for env, expected in [({}, "False"), ({"NCCL_SUPERVISOR_SOCKET": "absent.sock"}, "True")]:
        result = sandbox.spawn(*loaded, env=env).finish()
        assert (result.stdout.strip(), result.stderr) == (expected, "")


def test_the_images_build_context_is_enough_for_the_wheel(tmp_path):
    admitted = re.findall("^!(.*)", (REPOSITORY / ".dockerignore").read_text(), re.M)
    subprocess.run(["cp", "-a", "--parents", *admitted, tmp_path], cwd=REPOSITORY, check=True)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", tmp_path]
    result = subprocess.run(build, capture_output=True, text=True)

    assert result.returncode == 0, result.stdout + result.stderr
