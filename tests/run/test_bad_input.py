"""Bad input gets one line and status 2. A bad disk gets one line, and the job goes on."""

import socket
import sqlite3
import subprocess
from pathlib import Path

import pytest

from support.sandbox import SUPERVISOR

CASES = [
    ("missing.py", "cannot read the script missing.py: no such file"),
    ("-m missing.train", "cannot find the module missing.train"),
    ("--no-python script.py", "cannot run script.py"),
    ("-m --no-python script", "exclude each other"),
    ("", "Missing argument 'SCRIPT'"),
    ("--hang-timeout=soon script.py", "'soon' is not a duration. Give seconds"),
    ("--keep-memory=64 script.py", "'64' is not a size. Give a number with a unit"),
    ("--hang-timeout=-3 script.py", "'-3' is not a duration"),
    ("--busy-timeout=nan script.py", "'nan' is not a duration"),
    ("--stall-timeout=0 script.py", "longer than 0"),
    ("--hang-timeout=1m --busy-timeout=20 script.py", "--busy-timeout (20 s) is shorter than --hang-timeout (60 s)"),
    ("--report=missing/report.json script.py", "cannot write the report missing/report.json: No such file"),
    ("--report=/proc/report.json script.py", "cannot write the report"),
    ("--report=/dev/null script.py", "not a regular file"),
    ("--report script.py script.py", "script.py: that file holds something other than a report"),
    ("--log-dir=script.py script.py", "cannot write logs in script.py: it is a file"),
    ("--log-dir=/proc/logs script.py", "Give --log-dir a writable folder"),
    ("--nproc-per-node=0 script.py", "give a number from 1 to 256"),
    ("--nproc-per-node=99999 script.py", "give a number from 1 to 256"),
    ("--nproc-per-node=many script.py", "torch knows no such device"),
    ("--nproc-per-node=gpu script.py", "torch sees no such device here"),
    ("--nnodes=2 --rdzv-backend=c10d script.py", "several nodes need a place to meet"),
    ("--nnodes=2 --standalone script.py", "--standalone is for one node"),
    ("--nnodes=2 --rdzv-backend=etcd --rdzv-endpoint=localhost:1 script.py", "Use c10d or static"),
    ("--nnodes=2 --supervisor=localhost:1 script.py", "the same --job or --rdzv-id"),
    ("--rdzv-conf=join_timeout=soon script.py", "join_timeout=soon is not a duration"),
    ("--supervisor=localhost:1 --token-file=missing script.py", "cannot read missing"),
    ("--supervisor=localhost:1 --tls-cert=script.py script.py", "go together"),
    ("--supervisor=localhost:1 --tls-ca=script.py script.py", "holds no certificate"),
    ("--nnodes=3:2 script.py", "MIN not above MAX"),
    ("--max-restarts=-1 script.py", "--max-restarts"),
    ("--tee=4 script.py", "--tee=4: give 0 (none)"),
    ("--local-ranks-filter=a script.py", "like 0,1,2"),
    ("--signals-to-handle=SIGKILL script.py", "SIGKILL is no signal to stop on"),
    ("--rdzv-endpoint=host:99999 script.py", "give HOST:PORT"),
    ("--master-port=1234 --node-rank=1 script.py", "Use --node-rank=0"),
    ("--hang-timout=5 script.py", "--hang-timeout"),
    ("--job=a\x1b[2Jb script.py", "printable characters"),
]


def assert_refused(result, words):
    assert result.returncode == 2, result.stderr
    assert result.stderr.startswith("supervisor: ")
    assert result.stderr.count("\n") == 1, result.stderr
    assert words in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(("arguments", "words"), CASES, ids=[ascii(arguments) for arguments, _ in CASES])
def test_run_refuses(sandbox, arguments, words):
    sandbox.script("print('started')")

    assert_refused(sandbox.command("run", *arguments.split(), env={"CUDA_VISIBLE_DEVICES": ""}), words)


def test_a_bad_variable_is_named(sandbox):
    result = sandbox.command("run", sandbox.script(""), env={"PET_MAX_RESTARTS": "lots"})

    assert_refused(result, "PET_MAX_RESTARTS")


def test_a_report_replaces_only_a_report(sandbox):
    path = sandbox.script("", "out.json")
    for name in ("first", "second"):
        sandbox.run(f"--job={name}", "--report=out.json", "--no-python", "true")
        assert f'"job": "{name}"' in path.read_text()

    job = sandbox.start("--report=out.json", "--no-python", "sh", "-c", "until [ -e go ]; do sleep 0.05; done")
    job.wait_for(lambda: '"state": "running"' in path.read_text(), "the report")
    path.write_text('{"loss": 0.1}')
    sandbox.script("", "go")
    assert job.finish().stderr.count("holds something other than a report") == 1
    assert path.read_text() == '{"loss": 0.1}'


def test_a_port_in_use(sandbox):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = sandbox.command("run", f"--master-port={port}", sandbox.script(""))

    assert_refused(result, f"port {port} on 127.0.0.1 is in use. Choose another with --master-port")


def test_a_runtime_folder_that_others_can_write_to(sandbox):
    shared = Path(sandbox.env["NCCL_SUPERVISOR_RUNTIME_DIR"])
    shared.chmod(0o777)

    assert_refused(sandbox.command("run", sandbox.script("")), "another user owns it or may write to it")


@pytest.mark.parametrize("command", ["status", "incidents", "collectives"])
def test_an_unknown_job(sandbox, command):
    assert_refused(sandbox.command(command, "x' OR '1'='1"), "no job named x' OR '1'='1")


def test_a_full_disk_costs_the_logs_the_report_and_the_history_but_not_the_job(sandbox):
    if subprocess.run(["unshare", "--map-root-user", "--mount", "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace, for a small disk of its own")
    (sandbox.folder / "disk").mkdir()
    script = sandbox.script(
        "import contextlib, os, sys\n"
        "with contextlib.suppress(OSError), open('disk/filler', 'ab', buffering=0) as filler:\n"
        "    while True:\n"
        "        filler.write(bytes(4096))\n"
        "print('x' * 100_000)\n"
        "print('still here')\n"
        "sys.exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0')\n"
    )
    mounted = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=8k none disk && exec "$@"',
        "-",
    ]
    flags = ["--max-restarts=1", "--tee=1", "--log-dir=disk/logs", "--report=disk/report.json"]
    job = sandbox.run(*flags, script, command=[*mounted, *SUPERVISOR], env={"NCCL_SUPERVISOR_STATE_DIR": "disk/state"})

    assert job.stdout.count("still here") == 2
    for what in ("cannot write the report", "cannot write the history", "stdout.log: No space left"):
        assert job.stderr.count(what) == 1, job.log
    assert "succeeded after 1 restart" in job.stderr


@pytest.mark.parametrize("damage", ["garbage", "newer"])
def test_a_history_that_we_cannot_read_is_left_as_it_is(sandbox, damage):
    path = sandbox.folder / "state" / "history.db"
    path.parent.mkdir()
    if damage == "garbage":
        path.write_bytes(b"not a database" * 100)
    else:
        sqlite3.connect(path, isolation_level=None).execute("PRAGMA user_version = 99").connection.close()
    before = path.read_bytes()

    result = sandbox.command("incidents")
    assert (result.returncode, result.stderr.count("\n"), result.stderr.count(str(path))) == (1, 1, 1)
    sandbox.run("--job=later", "--no-python", "true")
    assert [job["job"] for job in sandbox.json("incidents")] == ["later"]
    assert path.read_bytes() == before
