"""`supervisor run` beside the real torchrun."""

import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.run import get_args_parser

from nccl_supervisor.supervisor.cli.commands.run import run
from support.ports import reserved_port
from support.sandbox import DEADLINE_S, TORCH_VERSION

like_ours = pytest.mark.skipif(TORCH_VERSION < (2, 13), reason="we follow the flags and defaults of torchrun 2.13")

DUMP = """
import json, os, sys
seen = {"env": dict(os.environ), "argv": sys.argv, "path": sys.path, "flags": list(sys.orig_argv[1:2])}
seen["own_session"] = os.getsid(0) == os.getpid()
seen["customised"] = getattr(sys.modules.get("sitecustomize"), "OWNER", None)
with open(f"{sys.argv[1]}/{os.environ['RANK']}.json", "w") as file:
    json.dump(seen, file)
"""


def torchrun(sandbox, *arguments, env=None):
    command = [sys.executable, "-m", "torch.distributed.run", *map(str, arguments)]
    options = {"cwd": sandbox.folder, "capture_output": True, "text": True, "timeout": DEADLINE_S}
    result = subprocess.run(command, env=sandbox.env | (env or {}), **options)
    assert result.returncode == 0, result.stderr
    return result


def dumps(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("*.json"))]


def parse(*arguments):
    return run.make_context("run", [*arguments, "script.py"]).params


@pytest.mark.parametrize(
    ("flags", "env", "made_up"),
    [
        (["--nproc_per_node=2"], {}, {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}),
        (
            ["--master-port={port}", "--rdzv-id=abc", "--role", "trainer", "--virtual-local-rank"],
            {"PET_NPROC_PER_NODE": "2", "PET_MAX_RESTARTS": "4", "OMP_NUM_THREADS": "3", "CUDA_VISIBLE_DEVICES": "5,7"},
            set(),
        ),
        (
            ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:{port}", "--local-addr=127.0.0.1"],
            {"PYTHONPATH": "site", "PET_SIGNALS_TO_HANDLE": "SIGTERM"},
            {"MASTER_PORT"},
        ),
        pytest.param(
            ["--master-port={port}", "--nproc-per-node=2", "--virtual-local-rank"],
            {"HIP_VISIBLE_DEVICES": "4,6", "CUDA_VISIBLE_DEVICES": "0"},
            set(),
            marks=pytest.mark.skipif(TORCH_VERSION < (2, 16), reason="an older torchrun may not read ROCm's variable"),
        ),
    ],
    ids=["defaults", "static", "c10d", "rocm"],
)
@like_ours
def test_workers_get_torchruns_environment(sandbox, flags, env, made_up):
    script = sandbox.script(DUMP)
    for name in ("ours", "theirs", "site"):
        (sandbox.folder / name).mkdir()
    sandbox.script("OWNER = 'the user'", "site/sitecustomize.py")
    flags = [flag.format(port=reserved_port()) for flag in flags]
    arguments = ["--role=mine", "-m", "--", "two words", ""]

    sandbox.run(*flags, script, "ours", *arguments, env=env)
    torchrun(sandbox, *flags, script, "theirs", *arguments, env=env)

    ours, theirs = dumps(sandbox.folder / "ours"), dumps(sandbox.folder / "theirs")
    assert len(ours) == len(theirs) > 0
    timed = TORCH_VERSION < (2, 15)
    for mine, other in zip(ours, theirs, strict=True):
        differing = {name for name in mine["env"] | other["env"] if mine["env"].get(name) != other["env"].get(name)}
        may_differ = made_up | {"TORCHELASTIC_ERROR_FILE", "TEST_LAUNCHER"}
        assert {name for name in differing - may_differ if not name.startswith("NCCL_SUPERVISOR_")} == {
            "NCCL_RAS_ADDR",
            "NCCL_SET_THREAD_NAME",
            "TORCH_NCCL_ASYNC_ERROR_HANDLING",
            *["TORCH_NCCL_ENABLE_TIMING"] * timed,
        }
        assert mine["env"].keys() >= other["env"].keys()
        assert mine["env"]["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "3"
        assert mine["env"].get("TORCH_NCCL_ENABLE_TIMING") == ("1" if timed else None)
        assert mine["argv"] == [str(script), "ours", *arguments]
        for fact in ("path", "flags", "own_session", "customised"):
            assert mine[fact] == other[fact]
        assert mine["customised"] == ("the user" if "PYTHONPATH" in env else None)


def torchruns_flags():
    """Each spelling, with torchrun's action and our flag of that name, if there is one."""
    ours = {option: parameter for parameter in run.params for option in parameter.opts}
    return [
        (option, action, ours.get(option.replace("_", "-")))
        for action in get_args_parser()._actions
        for option in action.option_strings
        if option not in ("-h", "--help")
    ]


def test_we_lack_no_flag_of_the_installed_torchrun():
    lacking = [option for option, _, parameter in torchruns_flags() if parameter is None]

    assert not lacking, f"the installed torchrun has {', '.join(lacking)}: add to FLAGS in cli/flags/torchrun.py"


@like_ours
def test_the_flags_have_torchruns_defaults_choices_and_variables():
    for option, action, parameter in torchruns_flags():
        if parameter is None:
            continue
        assert parameter.is_flag == (action.nargs == 0), option
        assert all(parameter.type.convert(choice, parameter, None) for choice in action.choices or []), option
        reads_variable = type(action).__name__ in ("env", "check_env")
        assert (f"PET_{action.dest.upper()}" in str(parameter.envvar)) == reads_variable, option
        # We must know whether --node-rank was given. With the static backend its default is 0 all the same.
        if action.default not in (None, []) and parameter.help != "No effect." and parameter.name != "node_rank":
            assert parse()[parameter.name] == action.default, option


def test_flags_may_have_underscores_or_be_cut_short():
    assert parse("--nproc_per_node", "3")["nproc_per_node"] == parse("--nproc=3")["nproc_per_node"] == "3"
    assert parse("--hang_timeout=5m")["hang_timeout"] == 300
    assert (parse("-r3")["redirects"], parse("--nnode=1")["nnodes"]) == ("3", "1")


def test_the_flags_that_came_with_torchrun_2_14(sandbox):
    job = sandbox.run(
        "--tee=1", "--log-dir=logs", "--log-line-prefix-template=${hostname}:${rank}: ", "--no-python", "echo", "hi"
    )

    assert job.stdout == f"{socket.gethostname()}:0: hi\n"
    assert "supervisor completion zsh" in sandbox.command("run", "--print-completion=zsh").stderr


@pytest.mark.parametrize("variable", ["PET_EXIT_BARRIER_TIMEOUT", "TORCH_ELASTIC_EXIT_BARRIER_TIMEOUT"])
def test_the_exit_barrier_timeout_is_read_from_both_its_variables(monkeypatch, variable):
    monkeypatch.setenv(variable, "1800.5")

    assert parse()["exit_barrier_timeout"] == 1800.5


def test_a_finished_node_stays_for_the_others_whatever_the_exit_barrier_timeout(sandbox):
    flags = ["--nnodes=2", f"--master-port={reserved_port()}", "--exit_barrier_timeout=0", "--no-python", "sh", "-c"]
    first = sandbox.start("--node-rank=0", *flags, "true")
    last = sandbox.start("--node-rank=1", *flags, "until [ -e finish ]; do sleep 0.1; done; exit 3")

    def rank_0_has_ended():
        return any(rank["state"] == "exited" for job in sandbox.json("status") for rank in job["ranks"])

    first.wait_for(rank_0_has_ended, "rank 0's end")
    (sandbox.folder / "finish").touch()

    for node in (first, last):
        assert [(each["kind"], each["ranks"]) for each in node.finish(1).acted_on] == [("crash", [1])]
        assert "--exit-barrier-timeout has no effect: " in node.stderr


def test_virtual_local_ranks_need_as_many_of_rocms_visible_devices(sandbox):
    env = {"HIP_VISIBLE_DEVICES": "4", "CUDA_VISIBLE_DEVICES": "0,1"}
    result = sandbox.command("run", "--virtual-local-rank", "--nproc-per-node=2", "--no-python", "true", env=env)

    assert (result.returncode, "HIP_VISIBLE_DEVICES is 4" in result.stderr) == (2, True), result.stderr


def test_a_flag_beats_its_variable(monkeypatch):
    monkeypatch.setenv("PET_MAX_RESTARTS", "5")
    monkeypatch.setenv("PET_STANDALONE", "1")
    monkeypatch.setenv("NCCL_SUPERVISOR_HANG_TIMEOUT", "2h")
    monkeypatch.setenv("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "7")

    flags = parse()
    assert (flags["max_restarts"], flags["standalone"], flags["hang_timeout"], flags["shutdown_timeout"]) == (
        5,
        True,
        7200,
        7,
    )
    assert parse("--max-restarts=1")["max_restarts"] == 1


@pytest.mark.parametrize(
    "flags",
    [
        ["--redirects=0:1,1:2", "--tee=2:3", "--duplicate-stdout-filters=apple,plum"],
        ["-t", "3", "--local-ranks-filter=1", "--role=worker"],
        ["--local_ranks_filter=0,2"],
    ],
    ids=["redirects", "tee", "filter"],
)
@like_ours
def test_log_flags_give_the_same_files_and_console(sandbox, flags):
    def files(name):
        [folder] = (sandbox.folder / name).glob("none_*")
        return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.log")}

    def said(text):
        return sorted(re.findall(r"(?:\[\w+\]:)?(?:apple|pear|error) \d", text))

    script = sandbox.script(
        "import os\n"
        "for fd, word in (1, 'apple'), (1, 'pear'), (2, 'error'):\n"
        "    os.write(fd, f'{word} {os.environ[\"RANK\"]}\\n'.encode())\n"
    )
    shape = ["--nproc-per-node=3", f"--master-port={reserved_port()}", *flags]
    ours = sandbox.run(*shape, "--log-dir=ours", script)
    theirs = torchrun(sandbox, *shape, "--log-dir=theirs", script)

    assert files("ours") == files("theirs")
    assert said(ours.stdout) == said(theirs.stdout) != []
    assert said(ours.stderr) == said(theirs.stderr) != []


def test_a_module_is_run_as_python_would(sandbox):
    (sandbox.folder / "package").mkdir()
    sandbox.script("import sys\nprint(__name__, __package__, sys.argv[1:])", "package/train.py")

    assert sandbox.run("-m", "package.train", "-x").stdout == "__main__ package ['-x']\n"


def test_a_program_that_is_not_python_runs_unwatched(sandbox):
    job = sandbox.start("--no-python", "sh", "-c", "echo $RANK; until [ -e finish ]; do sleep 0.1; done")
    job.wait_for(lambda: "not watching rank 0: only the exit status counts" in job.stderr, "the warning")

    assert [rank["state"] for rank in sandbox.json("status")[0]["ranks"]] == ["unwatched"]
    (sandbox.folder / "finish").touch()
    job.finish()


def test_in_a_shell_script_the_python_with_the_group_speaks_for_the_rank(sandbox):
    sandbox.script(
        "import threading, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "threading.Event().wait() if dist.get_rank() else dist.barrier()\n"
    )
    python = sys.executable
    wrapper = (
        f"{python} -c 'raise OSError' 2>/dev/null; {python} -c 'import signal; signal.pause()' & {python} script.py"
    )
    job = sandbox.run("--nproc-per-node=2", "--hang-timeout=2", "--no-python", "sh", "-c", wrapper, status=1)

    assert [(incident["kind"], incident["ranks"]) for incident in job.acted_on] == [("hang", [1])]
    assert "script.py:3" in job.stderr


def test_a_workers_children_stay_dormant(sandbox):
    script = sandbox.script(
        "import multiprocessing, subprocess, sys\n"
        "is_touched = 'len(os.listdir(\"/proc/self/task\")) > 1 or sys.excepthook is not sys.__excepthook__'\n"
        "subprocess.run([sys.executable, '-c', f'import os, sys; print({is_touched}); 1 / 0'])\n"
        "child = multiprocessing.get_context('fork').Process(target=__import__('ctypes').string_at, args=[0])\n"
        "child.start()\n"
        "child.join()\n"
        "print('nccl_supervisor' in sys.modules, 'torch' in sys.modules)\n"
    )
    job = sandbox.run(script)

    assert job.stdout == "False\nTrue False\n"
    assert job.report["incidents"] == []


@pytest.mark.parametrize("kind", ["auto", "cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_workers_are_counted_as_torchrun_counts_them(sandbox, kind):
    from torch.distributed.run import determine_local_world_size

    job = sandbox.run(f"--nproc-per-node={kind}", "--no-python", "true")

    assert len(job.report["ranks"]) == determine_local_world_size(kind)


def test_a_flag_that_cannot_apply_says_so(sandbox):
    flags = ["--monitor-interval=5", "--start-method=fork", "--numa-binding=node", "--rdzv-conf=a=1", "--logs-specs=x"]
    flags += ["--event-log-handler=console", "--rdzv-backend=etcd", "--master-port=1234", "--node-rank=2"]
    job = sandbox.run(*flags, "--no-python", "true")

    for flag in flags:
        assert re.search(f"^supervisor: {flag.partition('=')[0]}.* (has no effect|is not used): ", job.stderr, re.M), (
            flag
        )


def test_the_launcher_never_imports_torch(sandbox):
    job = sandbox.start("--no-python", "sh", "-c", "echo up; until [ -e finish ]; do sleep 0.1; done")
    job.wait_for_output("up")

    assert "libtorch" not in Path(f"/proc/{job.process.pid}/maps").read_text()
    (sandbox.folder / "finish").touch()
    job.finish()
