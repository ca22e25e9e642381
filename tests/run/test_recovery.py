"""Restarts: real models come back to the weights of a run without faults."""

import re
import subprocess
import sys

import pytest
import torch

from support.ports import reserved_port
from support.sandbox import NEVER, REPOSITORY, SCRIPTS


@pytest.mark.long
def test_the_demo_trains_through_a_crash_and_a_hang(sandbox):
    demo = [sys.executable, REPOSITORY / "examples" / "demo.py"]
    env = sandbox.env | {"NCCL_SUPERVISOR_STANDBY": "auto"}
    result = subprocess.run(demo, env=env, cwd=sandbox.folder, capture_output=True, text=True, timeout=600)

    assert result.returncode == 0, result.stdout + result.stderr
    assert "The weights match" in result.stdout
    assert re.search(r"^0 .* waiting +all_reduce #\d+ +[\d.]+ +1 +train.py:\d+$", result.stdout, re.M), result.stdout
    assert re.findall(r"supervisor: attempt (\d): (crash|hang): rank 1", result.stderr) == [
        ("0", "crash"),
        ("1", "hang"),
    ]
    assert re.findall(r"restarted \((\d) of 2\); training again after", result.stderr) == ["1", "2"]


@pytest.mark.long
def test_an_unchanged_trainer_script_recovers_from_a_kill_and_a_hang(sandbox):
    flags = ["--nproc-per-node=2", "--max-restarts=2", "--hang-timeout=3", f"--busy-timeout={NEVER}"]
    env = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
    for name in ("reference", "recovered"):
        (sandbox.folder / name).mkdir()
    no_step = 0
    sandbox.run(*flags, SCRIPTS / "inject.py", no_step, SCRIPTS / "hf_trainer.py", "reference", env=env)
    job = sandbox.run(*flags, SCRIPTS / "inject.py", 12, SCRIPTS / "hf_trainer.py", "recovered", env=env)

    assert [(each["kind"], each["ranks"], each["action"]) for each in job.acted_on] == [
        ("crash", [1], "restart"),
        ("hang", [1], "restart"),
    ]
    reference, recovered = (
        torch.load(sandbox.folder / name / "final.pt")["model"] for name in ("reference", "recovered")
    )
    torch.testing.assert_close(recovered, reference, rtol=0, atol=1e-6)


def test_each_attempt_has_a_fresh_store_that_outlives_rank_0(sandbox):
    script = sandbox.script(
        "import os, sys, psutil, torch.distributed as dist\n"
        "store = dist.TCPStore(os.environ['MASTER_ADDR'], int(os.environ['MASTER_PORT']))\n"
        "if os.environ['RANK'] == '0':\n"
        "    sys.exit(store.set('pid', str(os.getpid())))\n"
        "first = int(store.get('pid'))\n"
        "while psutil.pid_exists(first):\n"
        "    pass\n"
        "print('visits', store.add('visits', 1))\n"
        "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')\n"
    )
    job = sandbox.run("--nproc-per-node=2", "--max-restarts=1", f"--master-port={reserved_port()}", script)

    assert job.stdout.splitlines() == ["visits 1", "visits 1"]


def test_a_store_helper_that_died_is_replaced(sandbox):
    script = sandbox.script(
        "import os, sys, time, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "print('ready')\n"
        "while not os.path.exists('go'):\n"
        "    time.sleep(0.05)\n"
        "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')\n"
    )
    job = sandbox.start("--max-restarts=1", script)
    job.wait_for_output("ready")
    helpers = [process for process in job.processes() if process.cmdline()[1].endswith("store.py")]
    next(process for process in helpers if not process.children()).kill()
    job.wait_for(lambda: "the process that hosts the store has ended" in job.stderr, "the warning")
    (sandbox.folder / "go").touch()

    assert job.finish().stdout.count("ready") == 2


def test_the_budget_runs_out_after_a_back_off(sandbox):
    job = sandbox.run(
        "--max-restarts=3", "--no-python", "sh", "-c", "echo $TORCHELASTIC_RESTART_COUNT; exit 7", status=1
    )

    assert job.stdout.split() == ["0", "1", "2", "3"]
    assert [incident["action"] for incident in job.acted_on] == ["restart", "restart", "restart", "fail"]
    assert job.stderr.count("the next starts in 1 s") == 1
    assert "no restart is left (--max-restarts=3)" in job.stderr
    assert (job.report["state"], job.report["exit_status"], job.report["ranks"][0]["state"]) == ("failed", 1, "crashed")


def test_a_save_under_way_is_finished_before_the_fence(sandbox):
    script = sandbox.script(
        "import os, pathlib, threading, time\n"
        "def save_checkpoint():\n"
        "    pathlib.Path('saving').touch()\n"
        "    while not os.path.exists('disk is back'):\n"
        "        time.sleep(0.05)\n"
        "    pathlib.Path('saved').touch()\n"
        "if os.environ['RANK'] == '0':\n"
        "    save_checkpoint()\n"
        "    threading.Event().wait()\n"
        "while not os.path.exists('saving'):\n"
        "    time.sleep(0.05)\n"
        "raise ValueError\n"
    )
    job = sandbox.start("--nproc-per-node=2", f"--shutdown-timeout={NEVER}", script)
    job.wait_for(lambda: [each["state"] for each in sandbox.json("status")] == ["stopping"], "the teardown")
    (sandbox.folder / "disk is back").touch()
    job.finish(1)

    assert (sandbox.folder / "saved").exists()


def test_a_save_that_never_ends_gets_only_the_shutdown_timeout(sandbox):
    script = sandbox.script(
        "import os, pathlib, threading, time\n"
        "def save_checkpoint():\n"
        "    pathlib.Path('saving').touch()\n"
        "    threading.Event().wait()\n"
        "if os.environ['RANK'] == '0':\n"
        "    save_checkpoint()\n"
        "while not os.path.exists('saving'):\n"
        "    time.sleep(0.05)\n"
        "raise ValueError\n"
    )
    job = sandbox.run("--nproc-per-node=2", "--shutdown-timeout=1", script, status=1)

    assert [rank["state"] for rank in job.report["ranks"]] == ["killed", "crashed"]
