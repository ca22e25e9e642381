"""The morning after: finding a job, reading its logs, and sending a bundle of it."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import grpc
import pytest

from nccl_supervisor.proto.v1.node_record_pb2 import ReadLogRequest
from nccl_supervisor.proto.v1.supervisor_pb2_grpc import SupervisorStub
from support.ports import reserved_port
from support.sandbox import BACKENDS, DEADLINE_S, NEVER, SCRIPTS, TORCHRUN, python_path, wait_for

pytestmark = pytest.mark.long

# It needs no torch. Rank 1 fails in attempt 0, and the next attempt waits for the test.
NIGHT = """
import os, sys, time
rank, attempt = int(os.environ["RANK"]), int(os.environ["TORCHELASTIC_RESTART_COUNT"])
for line in range(100):
    print(f"line {line} of rank {rank} in attempt {attempt}")
print(f"\\x1b[31mred\\x1b[0m \\x1b]0;title\\x07 <script>alert(1)</script>\\n10%\\r100%", file=sys.stderr)
open(f"ready-{rank}-{attempt}", "w").close()
while not os.path.exists("finish"):
    if (rank, attempt) == (1, 0) and os.path.exists("ready-0-0"):
        raise ValueError("the night's fault")
    time.sleep(0.05)
"""
LEAKS = """
import os, sys, threading, time
threading.Thread(target=threading.Event().wait, name=f"upload {os.environ['HF_TOKEN']}", daemon=True).start()
print(dict(os.environ), sys.argv, open("token").read(), os.environ["HF_TOKEN"], sep="\\n")
print("<script>alert(1)</script> last words", file=sys.stderr)
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    password = "made-up-in-source"; raise ValueError(f"denied {os.environ['FROM_WRAPPER_KEY']} {sys.argv[2]}")
open("ready", "w").close()
while not os.path.exists("finish"):
    time.sleep(0.05)
"""
SAVES = """
import os, pickle, sys, time, torch, torch.distributed as dist
def train():
    began = time.monotonic()
    while time.monotonic() - began < 2:
        dist.all_reduce(weights)
        pickle.dumps(torch.ones(1))
        time.sleep(0.02)
dist.init_process_group(sys.argv[1])
weights = torch.ones(1, device="cuda" if sys.argv[1] == "nccl" else "cpu")
train()
torch.save({"weights": weights}, "checkpoint.pt")
saved_at = time.monotonic()
assert torch.load("checkpoint.pt")["weights"].device == weights.device
train()
print(time.monotonic() - saved_at)
os._exit(3)
"""
WAITS = ["--no-python", "sh", "-c", "echo ready; until [ -e finish ]; do sleep 0.1; done"]


def wait_for_file(job, sandbox, name):
    job.wait_for((sandbox.folder / name).exists, name)


def said(sandbox, *arguments):
    result = sandbox.command(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def refusal(sandbox, *arguments):
    result = sandbox.command(*arguments)
    assert result.returncode and result.stderr.count("\n") == 1, result.stderr
    return result.stderr


def bundled(sandbox, *arguments):
    said(sandbox, "bundle", *arguments, "--output=bundle.zip")
    with zipfile.ZipFile(sandbox.folder / "bundle.zip") as archive:
        assert archive.namelist() == ["index.html", "report.json"]
        return [archive.read(name).decode() for name in archive.namelist()]


def test_an_incident_leads_to_its_logs_while_the_job_runs_and_afterwards(sandbox):
    flags = ["--nproc-per-node=2", "--max-restarts=1", "--redirects=3", "--log-dir=logs"]
    job = sandbox.start(*flags, sandbox.script(NIGHT, "night.py"))
    wait_for_file(job, sandbox, "ready-0-1")
    [listed] = sandbox.json("jobs")
    assert (listed["script"], listed["outcome"], listed["restarts"]) == ("night", "running", 1)
    assert "line 99 of rank 0 in attempt 1" in said(sandbox, "logs", "night", "--attempt=1")
    assert f"Stopping job {listed['job']}" in said(sandbox, "stop", "nig")
    job.finish(143)

    [folder] = (sandbox.folder / "logs").glob(f"*{listed['job']}_20??-??-??_*")
    paths = [str(folder / "attempt_0" / "1" / name) for name in ("stdout.log", "stderr.log")]
    assert [file["path"] for file in job.report["incidents"][0]["logs"]] == paths
    assert paths[1] in job.stderr and paths[1] in said(sandbox, "incidents", "night")
    shown = said(sandbox, "logs", "night.py", "-n", "10")
    assert re.findall(r"line (\d+) of rank 1 in attempt 0", shown) == list(map(str, range(90, 100)))
    assert "red \\x1b]0;title\\x07 <script>alert(1)</script>\n100%\n" in shown and "ValueError: the night" in shown
    assert said(sandbox, "logs", "night", "--rank=0", "--attempt=0", "--all").count("of rank 0 in attempt 0") == 100
    own = said(sandbox, "logs", "night", "--launcher")
    assert re.search(r"^20\d\d-\d\d-\d\d \d\d:\d\d:[\d.]+[+-]\d\d:\d\d attempt 0: crash: rank 1", own, re.M)
    assert "has had 1 incident" in refusal(sandbox, "logs", "night", "--incident=2")
    assert "no rank 2" in refusal(sandbox, "logs", "night", "--rank=2", "--attempt=1")

    shutil.rmtree(folder)  # As if it were on another node.
    shown = said(sandbox, "logs", "night")
    assert "its last lines, from the report" in shown and "ValueError: the night's fault" in shown
    assert "none of these files" in refusal(sandbox, "logs", "night", "--rank=1", "--attempt=1")


def test_output_that_is_in_no_file_names_the_flags_and_a_shared_file_is_read_from_the_jobs_start(sandbox):
    sandbox.run("--job=unkept", "--no-python", "false", status=1, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    assert "--tee=3 --log-dir" in refusal(sandbox, "logs", "unkept")

    path = sandbox.script("an earlier job\n", "all.log")
    with path.open("a") as file:
        sandbox.run("--job=shared", "--no-python", "echo", "hello", stdout=file, stderr=file)
    shown = said(sandbox, "logs", "shared", "--all")
    assert ("an earlier job" in shown, shown.count("\nhello\n")) == (False, 1)
    path.write_text("a later job\n" * 100)
    os.utime(path, (time.time() + 3600,) * 2)
    shown = said(sandbox, "logs", "shared")
    assert ("a later job" in shown, shown.count("\nhello\n")) == (False, 1)


def test_a_daemon_gets_each_ranks_log_from_its_node_and_nothing_else(sandbox):
    sandbox.env["NCCL_SUPERVISOR_TOKEN"] = "made-up"
    where = f"--supervisor={(daemon := sandbox.serve()).address}"
    flags = [where, "--job=big", "--nnodes=2", "--redirects=1", "--log-dir=logs", "--no-python"]
    script = "seq $RANK 2 200000; touch ready-$RANK; until [ -e finish ]; do sleep 0.1; done"
    for node in [sandbox.start(*flags, "sh", "-c", script, stderr=subprocess.DEVNULL) for _ in "ab"]:
        wait_for_file(node, sandbox, "ready-0")
        wait_for_file(node, sandbox, "ready-1")

    def numbers():
        return re.findall(r"^\d+$", said(sandbox, "logs", "bi", "--rank=1", "--all", where), re.M)

    wait_for(lambda: numbers() == list(map(str, range(1, 200_000, 2))), "the whole file")
    with grpc.insecure_channel(daemon.address, [("grpc.enable_http_proxy", 0)]) as channel:

        def read(token="made-up", **fields):
            request, header = ReadLogRequest(job="big", bytes=7, **fields), ("authorization", f"Bearer {token}")
            try:
                piece = SupervisorStub(channel).ReadLog(request, metadata=[header], timeout=DEADLINE_S)
            except grpc.RpcError as error:
                return error.code().name
            return piece.trouble or piece.data

        assert [read(rank=1), read(rank=0, offset=2), read(offset=2**63)] == [b"199999\n", b"2\n4\n6\n8", b""]
        assert [read(rank=2), read(attempt=1), read("other")] == ["NOT_FOUND", "NOT_FOUND", "UNAUTHENTICATED"]
        assert read(stream="STDERR") == "that output is not kept in a file"
        for path in sandbox.folder.glob("logs/*/attempt_0/0/stdout.log"):
            path.unlink()
            path.symlink_to(sandbox.script("not a log", "private"))
        assert "symbolic links" in read()


def test_the_files_of_another_launcher_are_found(sandbox):
    script = "import torch.distributed as dist\ndist.init_process_group('gloo')\nprint('hello', flush=True)\n"
    script += "import time\ntime.sleep(1)\nraise ValueError('late')"
    launcher = [*TORCHRUN, "--standalone", "--redirects=3", "--log-dir=logs", sandbox.script(script, "night.py")]
    job = sandbox.agent("--", *launcher).finish(1)

    paths = {file["path"] for file in job.report["incidents"][0]["logs"]}
    assert paths == set(map(str, sandbox.folder.glob("logs/*/attempt_0/0/std*.log"))) != set()
    assert "\nhello\n" in said(sandbox, "logs", "night")


def test_a_script_finds_the_log_folder_by_its_run_id_as_under_torchrun(sandbox):
    script = 'cd logs/"$TORCHELASTIC_RUN_ID"_* && touch mine'
    sandbox.run("--standalone", "--log-dir=logs", "--no-python", "sh", "-c", script)

    assert len(list(sandbox.folder.glob("logs/*_sh-*/mine"))) == 1


def test_a_bundle_has_what_a_vendor_asks_for_and_no_secret(sandbox):
    sandbox.script("made-up-of-the-file", "token")
    sandbox.script(LEAKS, "leaks.py")
    secrets = {"HF_TOKEN": "made-up-of-the-hub", "DB": "postgres://me:made-up-of-the-url@db/runs"}
    gpus = {"PYTHONPATH": python_path(SCRIPTS / "fake_nvml"), "CUDA_VISIBLE_DEVICES": "0,1"}
    flags = ["--job=leaks", "--max-restarts=1", "--tee=3", "--log-dir=logs", "--token-file=token"]
    flags += [f"--supervisor=127.0.0.1:{reserved_port()}", f"--webhook=http://127.0.0.1:{reserved_port()}/made-up-hook"]
    wrapper = f'FROM_WRAPPER_KEY=made-up-$((40 + 2)) exec {sys.executable} -u leaks.py "$@"'
    command = ["--no-python", "sh", "-c", wrapper, "-", "--api-key", "made-up-of-the-flag", "--lr=0.125"]
    job = sandbox.start(*flags, *command, env=secrets | gpus)
    wait_for_file(job, sandbox, "ready")
    while_running = bundled(sandbox, "leaks")
    (sandbox.folder / "finish").touch()
    assert "made-up-of-the-hub" in job.finish().stdout

    for page, document in (while_running, bundled(sandbox)):
        assert re.findall(r".{0,60}made-up.{0,20}", page + document) == []
        wanted = ["ValueError: denied [redacted] [redacted]", "last words", "--lr=0.125", "torch 2.", "Test GPU"]
        assert [text for text in [*wanted, "GPU-hours", "the launcher&#x27;s log"] if text not in page] == []
        assert not re.search(r"<(script|link|img|a)\b", page)
        assert json.loads(document)["jobs"][0]["incidents"][0]["kind"] == "crash"
    assert "thread upload [redacted]" in while_running[0]
    assert "Stacks" in while_running[0].partition("Where the ranks are now")[2]
    assert "is not a bundle" in refusal(sandbox, "bundle", "-o", "leaks.py")
    assert (sandbox.folder / "leaks.py").read_text() == LEAKS


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_bill_has_the_work_since_a_save_too_short_for_any_poll(sandbox, backend):
    job = sandbox.run(sandbox.script(SAVES), backend, status=1)
    [incident] = job.acted_on

    assert (incident["no_save_seen"], incident["probably_repeated_s"]) == (
        False,
        pytest.approx(float(job.stdout), abs=1),
    )
    assert "work that was probably repeated" in said(sandbox, "status", "script")
    assert backend == "gloo" or job.report["lost_gpu_hours"] * 3600 >= incident["probably_repeated_s"]


def test_stop_means_the_job_that_was_submitted_again(sandbox):
    where = f"--supervisor={sandbox.serve().address}"
    flags = [where, "--job=again", f"--node-timeout={NEVER}", *WAITS]
    (killed := sandbox.start(*flags)).wait_for_output("ready")
    killed.process.kill()
    wait_for(lambda: sandbox.json("jobs", where)[0]["outcome"] == "unreachable", "the daemon to notice")
    (live := sandbox.start(*flags)).wait_for_output("ready")

    assert [job["outcome"] for job in sandbox.json("jobs", where)] == ["running", "unreachable"]
    assert [job["id"] for job in sandbox.json("status", "again")] == [live.report["id"]]
    said(sandbox, "stop", "again", where)
    live.finish(143)


@pytest.mark.parametrize("with_daemon", [False, True])
def test_a_job_is_found_again_after_its_runtime_folder_is_removed(sandbox, with_daemon):
    elsewhere = {"NCCL_SUPERVISOR_RUNTIME_DIR": sandbox.env["NCCL_SUPERVISOR_RUNTIME_DIR"] + "/daemon"}
    flags = [f"--supervisor={sandbox.serve(env=elsewhere).address}"] if with_daemon else []
    runtime = sandbox.env["NCCL_SUPERVISOR_RUNTIME_DIR"] = sandbox.env["NCCL_SUPERVISOR_RUNTIME_DIR"] + "/jobs"
    (job := sandbox.start(*flags, "--job=found", *WAITS)).wait_for_output("ready")

    for _ in range(2):
        os.rename(runtime, gone := Path(f"{runtime}-gone"))
        shutil.rmtree(gone)
        job.wait_for(lambda: [each["job"] for each in sandbox.json("status")] == ["found"], "it to be found")
    said(sandbox, "stop")
    job.finish(143)
    assert os.listdir(runtime) == []


def test_tee_waits_for_a_reader_that_pauses_and_keeps_a_long_line_whole(sandbox):
    script = sandbox.script("for line in range(10_000):\n    print(f'{line:99}')\nprint('x' * (5 << 20))")
    job = sandbox.start("--tee=3", "--log-dir=logs", script, stdout=subprocess.PIPE)
    job.wait_for(lambda: "waiting for the rest of the output to be read" in job.stderr, "the notice")

    with job.process.stdout as reader:
        lines = reader.read().decode().splitlines()
    assert lines == [f"[default0]:{line}" for line in [*(f"{line:99}" for line in range(10_000)), "x" * (5 << 20)]]
    job.finish()


def test_a_signal_ends_the_wait_for_a_reader_and_the_log_says_where_the_rest_is(sandbox):
    job = sandbox.start("--tee=1", "--log-dir=logs", "--no-python", "seq", "100000", stdout=subprocess.PIPE)
    job.wait_for(lambda: "waiting for the rest" in job.stderr, "the notice")
    job.process.terminate()

    assert re.search(r"nobody has read the last .* of output. It is in .*/logs/", job.finish().stderr)
    job.process.stdout.close()


def test_a_signal_ends_the_wait_for_a_reader_that_is_only_slow(sandbox):
    script = sandbox.script("for line in range(40_000):\n    print(f'{line:999}')")
    job = sandbox.start("--tee=1", "--log-dir=logs", script, stdout=subprocess.PIPE)

    with job.process.stdout as reader:
        pieces = []

        def read_some():
            pieces.append(os.read(reader.fileno(), 1 << 16))
            return pieces[-1]

        job.wait_for(lambda: read_some() and "waiting for the rest" in job.stderr, "the notice")
        job.process.terminate()
        wait_for(lambda: not read_some(), "the launcher to exit")

    assert sum(map(len, pieces)) < 30 << 20
    assert "nobody has read the last" in job.finish().stderr


def test_a_companion_makes_its_workers_socket_again(sandbox):
    script = 'echo "$NCCL_SUPERVISOR_SOCKET"; until [ -e finish ]; do sleep 0.1; done'
    (job := sandbox.agent("--", "sh", "-c", script)).wait_for_output("\n")
    socket = Path(job.stdout.strip())
    shutil.rmtree(socket.parent.rename(socket.parent.with_name("gone")))

    job.wait_for(socket.exists, "the socket")
    (sandbox.folder / "finish").touch()
    job.finish()
