"""Standby workers: a warm start must equal a cold one, and where it might not, the start is cold."""

import json
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from support.sandbox import BACKENDS, NEVER, REPOSITORY, SCRIPTS, TORCH_VERSION

pytestmark = pytest.mark.long

# A package for --preload. In a standby it says so, last of all the imports, and waits while `slow` exists.
HEAVY = """
import os, pathlib, sys, time
SETTING = os.environ.get("HEAVY_SETTING")
LOADED_WITHOUT_SCRIPT = not hasattr(sys.modules["__main__"], "seen")
print("heavy is loading")
if LOADED_WITHOUT_SCRIPT:
    pathlib.Path(f"standby-{os.getpid()}").touch()
    while os.path.exists("slow"):
        time.sleep(0.05)
"""
ALLOCATOR = "cudaMallocAsync" if TORCH_VERSION < (2, 15) else "native"  # The new NCCL backend aborts with the first.
SETTINGS = {"OMP_NUM_THREADS": "2", "CUDA_VISIBLE_DEVICES": "0", "PYTORCH_CUDA_ALLOC_CONF": f"backend:{ALLOCATOR}"}
PER_ATTEMPT = {"MASTER_PORT", "TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_ERROR_FILE", "NCCL_SUPERVISOR_ATTEMPT"}


def prepare(sandbox, heavy=HEAVY):
    for name in ("warm.py", "rig.py"):
        shutil.copy(SCRIPTS / name, sandbox.folder)
    sandbox.script(heavy, "heavy.py")
    set_settings(sandbox, **SETTINGS, HEAVY_SETTING="first")


def start(sandbox, *flags, backend="gloo", **options):
    flags = ["--standby=auto", "--preload=heavy", "--max-restarts=1", "--max-backoff=0", *flags]
    return sandbox.start(*flags, "warm.py", "-", backend, **options)


def set_settings(sandbox, **settings):
    sandbox.script(json.dumps(settings), "settings.json")


def seen(job, count):
    job.wait_for_output("seen {", count)
    return [json.loads(line.partition("seen ")[2]) for line in job.stdout.splitlines() if "seen {" in line]


def standbys(sandbox, job, count):
    """All that have loaded so far, the oldest first."""
    job.wait_for(lambda: len(list(sandbox.folder.glob("standby-*"))) >= count, f"{count} standbys")
    marks = sorted(sandbox.folder.glob("standby-*"), key=lambda mark: mark.stat().st_mtime_ns)
    return [int(mark.name.partition("-")[2]) for mark in marks]


def kill(sandbox, rank=0):
    (sandbox.folder / f"kill-{rank}").touch()


def finish(sandbox, job):
    (sandbox.folder / "finish").touch()
    return job.finish()


def lasting(start):
    for name in ("variables", "variables_at_start"):
        assert start[name].keys() >= PER_ATTEMPT
        start = start | {name: {key: value for key, value in start[name].items() if key not in PER_ATTEMPT}}
    return start | {"pid": None, "warm": None}


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_warm_start_equals_a_cold_one(sandbox, backend):
    prepare(sandbox)
    job = start(sandbox, "--nproc-per-node=2", "--tee=1", "--log-dir=logs", backend=backend)
    waiting = standbys(sandbox, job, 2)
    assert job.stdout.count("first line") == job.stdout.count("heavy is loading") == 2
    assert {Path(f"/proc/{pid}/oom_score_adj").read_text() for pid in waiting} == {"1000\n"}
    set_settings(sandbox, **SETTINGS, HEAVY_SETTING="first", READ_BY_NO_IMPORT="new")
    for pid in waiting:  # As a scheduler's warning to every process.
        psutil.Process(pid).send_signal(signal.SIGUSR1)
    kill(sandbox, 1)
    starts = seen(job, 4)
    cold, warm = (sorted(each, key=lambda start: start["rank"]) for each in (starts[:2], starts[2:]))
    finish(sandbox, job)

    assert [start["warm"] for start in cold + warm] == [False, False, True, True]
    assert {start["pid"] for start in warm} == set(waiting)
    assert [start["variables"].pop("READ_BY_NO_IMPORT") for start in warm] == ["new", "new"]
    assert list(map(lasting, warm)) == list(map(lasting, cold))
    assert (warm[0]["threads"], warm[0]["heavy"], warm[0]["torch_at_start"]) == (2, "first", False)
    assert warm[0]["allocator"] == (ALLOCATOR if backend == "nccl" else None)
    assert warm[0]["variables"]["TORCHELASTIC_RESTART_COUNT"] == "1"
    [log] = sandbox.folder.glob("logs/*/attempt_1/0/stdout.log")
    assert [log.read_text().count(text) for text in ("first line", "heavy is loading", "seen {")] == [1, 1, 1]
    assert len(standbys(sandbox, job, 2)) == 2  # No restart is left, so there are no new ones.
    phases = job.acted_on[0]["phases"]
    assert sum(phases.values()) == pytest.approx(job.acted_on[0]["lost_s"], abs=0.001)


@pytest.mark.gpu
@pytest.mark.parametrize("change", [{}, {"NCCL_NTHREADS": "128"}], ids=["same", "other_nccl_setting"])
def test_a_standby_with_its_gpu_set_up(sandbox, change):
    prepare(sandbox)
    job = start(sandbox, "--nproc-per-node=2", "--standby=gpu", backend="nccl")
    waiting = standbys(sandbox, job, 2)
    maps = [Path(f"/proc/{pid}/maps") for pid in waiting]
    job.wait_for(lambda: all("/dev/nvidia" in each.read_text() for each in maps), "the standbys' contexts")
    set_settings(sandbox, **SETTINGS, HEAVY_SETTING="first", **change)
    kill(sandbox, 1)

    assert [start["warm"] for start in seen(job, 4)[2:]] == [not change] * 2, job.log
    assert len(finish(sandbox, job).acted_on) == 1


def test_without_a_gpu_such_a_standby_is_a_plain_one(sandbox):
    prepare(sandbox)
    job = start(sandbox, "--standby=gpu")
    standbys(sandbox, job, 1)
    kill(sandbox)

    assert [start["warm"] for start in seen(job, 2)] == [False, True]
    finish(sandbox, job)


def test_after_a_slow_restart_the_log_says_what_to_preload(sandbox):
    prepare(sandbox, HEAVY + "import sluggish\n")
    sandbox.script("import time\ntime.sleep(1.5)\n", "sluggish.py")
    job = sandbox.start("--standby=auto", "--max-restarts=1", "warm.py", "-", "gloo")
    seen(job, 1)
    job.wait_for(lambda: any("NCCL_SUPERVISOR_STANDBY_FD" in each.environ() for each in job.processes()), "the standby")
    assert "--preload" not in job.stderr
    kill(sandbox)

    job.wait_for(lambda: "give --preload=heavy\n" in job.stderr, "the advice")


def test_an_edited_script_starts_cold(sandbox):
    prepare(sandbox)
    job = start(sandbox, "--preload=heavy,transformerz")
    standbys(sandbox, job, 1)
    sandbox.script((sandbox.folder / "warm.py").read_text().replace('"version": 1', '"version": 2'), "warm.py")
    kill(sandbox)

    assert [(start["version"], start["warm"]) for start in seen(job, 2)] == [(1, False), (2, False)]
    assert "warm.py has changed" in finish(sandbox, job).stderr
    assert "--preload transformerz has no effect" in job.stderr


@pytest.mark.parametrize(
    ("change", "field", "values", "words"),
    [
        ({"OMP_NUM_THREADS": "1"}, "threads", [2, 1], "imports torch with another OMP_NUM_THREADS"),
        ({"HEAVY_SETTING": "second"}, "heavy", ["first", "second"], "sets another HEAVY_SETTING"),
    ],
    ids=["before_torch", "after_torch"],
)
def test_a_script_that_sets_other_variables_this_time_starts_over(sandbox, change, field, values, words):
    prepare(sandbox)
    job = start(sandbox)
    standbys(sandbox, job, 1)
    set_settings(sandbox, **SETTINGS | {"HEAVY_SETTING": "first"} | change)
    kill(sandbox)

    assert [(start[field], start["warm"]) for start in seen(job, 2)] == [(value, False) for value in values]
    assert [rank["state"] for rank in sandbox.json("status")[0]["ranks"]] == ["running"]
    assert words in finish(sandbox, job).stderr


@pytest.mark.parametrize("driver", ["stand-in", pytest.param("real", marks=pytest.mark.gpu)])
def test_an_import_that_sets_up_the_driver_does_not_keep_the_last_attempts_gpu(sandbox, driver):
    sets_up = {
        "real": "import torch; torch.cuda.is_available()",
        "stand-in": "import ctypes, types\n"
        "ctypes.CDLL = lambda *_, **__: types.SimpleNamespace(cuDeviceGetCount=lambda _: 0)",
    }
    sandbox.script(HEAVY + sets_up[driver], "heavy.py")
    script = sandbox.script(
        "import os, torch, torch.distributed as dist\n"
        "seen = {}\n"  # By this, `heavy` knows that the script has begun.
        "restarted = os.environ['TORCHELASTIC_RESTART_COUNT'] == '1'\n"
        "os.environ['CUDA_VISIBLE_DEVICES'] = '0,1' if restarted else '0'\n"
        "import heavy\n"
        "dist.init_process_group('gloo')\n"
        "dist.barrier()\n"
        "print('warm', heavy.LOADED_WITHOUT_SCRIPT)\n"
        "while not os.path.exists('go'):\n"
        "    heavy.time.sleep(0.05)\n"
        "os._exit(not restarted)\n"
    )
    job = sandbox.start("--standby=auto", "--preload=heavy", "--max-restarts=1", script)
    standbys(sandbox, job, 1)
    (sandbox.folder / "go").touch()

    assert job.finish().stdout.count("warm False") == 2
    assert "sets another CUDA_VISIBLE_DEVICES" in job.stderr


def test_a_standby_that_died_is_replaced_and_one_that_is_not_ready_is_waited_for(sandbox):
    prepare(sandbox)
    (sandbox.folder / "slow").touch()
    job = start(sandbox)
    psutil.Process(standbys(sandbox, job, 1)[0]).kill()
    second = standbys(sandbox, job, 2)[1]
    kill(sandbox)
    job.wait_for(lambda: job.report["attempt"] == 1, "the next attempt")
    (sandbox.folder / "slow").unlink()

    assert seen(job, 2)[1]["pid"] == second
    assert len(finish(sandbox, job).acted_on) == 1


def test_a_straggler_is_reported_while_the_standbys_still_load(sandbox):
    prepare(sandbox)
    (sandbox.folder / "slow").touch()
    sandbox.script((SCRIPTS / "warm.py").read_text().replace("sleep(0.05)", "sleep(0.25 * RANK)"), "warm.py")
    job = start(sandbox, "--nproc-per-node=2")
    standbys(sandbox, job, 2)
    job.wait_for(lambda: "straggler: rank 1" in job.stderr, "the straggler's report")

    assert finish(sandbox, job).acted_on == []


def test_a_second_fault_before_the_standby_answers(sandbox):
    prepare(sandbox)
    job = start(sandbox, "--max-restarts=2")
    standbys(sandbox, job, 1)
    kill(sandbox)
    seen(job, 2)
    psutil.Process(standbys(sandbox, job, 2)[1]).send_signal(signal.SIGSTOP)
    kill(sandbox)

    assert [start["warm"] for start in seen(job, 3)] == [False, True, False]
    assert [incident["action"] for incident in finish(sandbox, job).acted_on] == ["restart", "restart"]


def test_ranks_that_change_after_a_node_is_lost(sandbox):
    prepare(sandbox)
    daemon = sandbox.serve()
    flags = [f"--supervisor={daemon.address}", "--job=j", "--nnodes=1:2", f"--rdzv-conf=last_call_timeout={NEVER}"]
    nodes = [start(sandbox, *flags, "--node-timeout=1") for _ in range(2)]
    standbys(sandbox, nodes[0], 2)
    first, second = sorted(nodes, key=lambda node: seen(node, 1)[0]["rank"])
    first.process.kill()

    assert [(start["rank"], start["world"], start["warm"]) for start in seen(second, 2)] == [
        (1, 2, False),
        (0, 1, False),
    ]
    finish(sandbox, second)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("PORT = os.environ.get('MASTER_PORT')", "the imports read MASTER_PORT"),
        pytest.param("import torch; torch.ones(1).cuda()", "the imports use the GPU", marks=pytest.mark.gpu),
    ],
)
def test_imports_that_cannot_be_done_ahead(sandbox, line, words):
    prepare(sandbox, HEAVY + line)
    job = start(sandbox)
    job.wait_for(lambda: f"a restart will be cold, since {words}" in job.stderr, "the reason")
    [pid] = standbys(sandbox, job, 1)
    job.wait_for(lambda: not psutil.pid_exists(pid), "the standby's end")

    assert finish(sandbox, job).stdout.count("first line") == 1


@pytest.mark.gpu
def test_a_warm_start_finds_the_memory_of_the_last_attempt_free(sandbox):
    """Takes 60% of the GPU, so that two attempts cannot hold theirs at once."""
    prepare(sandbox)
    takes = "kept = torch.empty(int(torch.cuda.mem_get_info()[1] * 0.6), dtype=torch.uint8, device=DEVICE)\n"
    sandbox.script((SCRIPTS / "warm.py").read_text().replace("dist.init_", f"{takes}dist.init_"), "warm.py")
    job = start(sandbox, backend="nccl")
    standbys(sandbox, job, 1)
    kill(sandbox)

    assert [start["warm"] for start in seen(job, 2)] == [False, True]
    assert len(finish(sandbox, job).acted_on) == 1


def test_little_free_memory(sandbox):
    """The launcher is told that the machine has as many GiB free, of 100, as the file `free` says."""
    launcher = (
        "import pathlib, runpy\n"
        "from nccl_supervisor.ncclext.shared import memory\n"
        "free = lambda: int(pathlib.Path('free').read_text() or 50) << 30\n"
        "memory.limits = lambda: [memory.Limit(free(), 100 << 30)]\n"
        "runpy.run_module('nccl_supervisor', run_name='__main__')\n"
    )
    prepare(sandbox)
    sandbox.script("15", "free")
    job = start(sandbox, command=[sys.executable, "-c", launcher])
    job.wait_for(lambda: "too little memory is free for standbys" in job.stderr, "the warning")
    assert not list(sandbox.folder.glob("standby-*"))
    sandbox.script("50", "free")
    [pid] = standbys(sandbox, job, 1)
    sandbox.script("5", "free")
    job.wait_for(lambda: not psutil.pid_exists(pid), "the standby's end")

    assert "memory is running low" in finish(sandbox, job).stderr


def test_a_standby_never_runs_the_script_by_itself(sandbox):
    boot = REPOSITORY / "src/nccl_supervisor/ncclext/boot"
    env = {"PYTHONPATH": str(boot), "NCCL_SUPERVISOR_STANDBY_FD": "99", "NCCL_SUPERVISOR_RECIPE": ""}
    for socket in ({"NCCL_SUPERVISOR_SOCKET": "absent"}, {}):
        assert sandbox.spawn(sys.executable, "-c", "print('ran')", env=env | socket).finish(1).stdout == ""


def test_preload_needs_names_and_a_restart(sandbox):
    script = sandbox.script("")

    assert "a-b is no module's name" in sandbox.command("run", "--preload=numpy,a-b", script).stderr
    assert "--preload has no effect" in sandbox.run("--preload=numpy", script).stderr
