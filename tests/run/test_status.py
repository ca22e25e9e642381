"""`status`, `incidents` and the report."""

import re
import stat
from pathlib import Path

import psutil

from support.sandbox import NEVER

TRAINS_THEN_WAITS = """
import os, time, torch, torch.distributed as dist
dist.init_process_group("gloo")
for _ in range(20):
    dist.all_reduce(torch.ones(1))
    time.sleep(0.05)
while dist.get_rank() == 1 and not os.path.exists("finish"):
    time.sleep(0.05)
dist.all_reduce(torch.ones(1))
dist.destroy_process_group()
"""
STORE_USER = """
import os, time, torch.distributed as dist
dist.init_process_group("gloo")
print("ready")
while not os.path.exists("finish"):
    time.sleep(0.05)
"""


def test_with_no_job_it_says_how_to_start_one(sandbox):
    for command in ("status", "incidents", "stacks", "collectives"):
        result = sandbox.command(command)
        assert (result.returncode, result.stderr) == (0, "")
        assert re.match("No job .* Start one with: supervisor run", result.stdout)
        assert sandbox.json(command) == []


def test_it_shows_who_waits_for_whom(sandbox):
    job = sandbox.start(
        "--nproc-per-node=3", "--job=llama", f"--hang-timeout={NEVER}", sandbox.script(TRAINS_THEN_WAITS)
    )

    def waiting():
        return [
            each for each in sandbox.json("status") if re.search("0, 2 have .* #21 .* is polling", str(each["waits"]))
        ]

    [report] = job.wait_for(waiting, "the wait to show")
    assert (report["version"], report["job"], report["state"], report["attempt"]) == (1, "llama", "running", 0)
    assert [(rank["state"], rank["waits_for"], rank["last_collective"]["seq"]) for rank in report["ranks"]] == [
        ("waiting", [1], 21),
        ("running", [], 20),
        ("waiting", [1], 21),
    ]
    assert all("script.py" in psutil.Process(rank["pid"]).cmdline()[-1] for rank in report["ranks"])
    table = sandbox.command("status").stdout
    assert re.search(r"^0 .* waiting +all_reduce #21 +[\d.]+ +1 +script.py:9$", table, re.M), table
    assert re.search(r"rank 1 is polling at script.py:\d+ .*\(acting in \d+ s\)", table), table
    (sandbox.folder / "finish").touch()

    job.finish()
    assert sandbox.json("status") == []
    assert "The last one was job llama: succeeded" in sandbox.command("status").stdout
    assert sandbox.json("status", "llama") == [job.report]


def test_it_shows_the_rate(sandbox):
    endless = TRAINS_THEN_WAITS.replace("range(20)", "range(10**6)")
    job = sandbox.start(sandbox.script(endless))

    def rates():
        return [rank["collectives_per_s"] for each in sandbox.json("status") for rank in each["ranks"]]

    # Each step sleeps for 50 ms, which bounds the rate from above.
    job.wait_for(lambda: any(2 < rate <= 20 for rate in rates()), "a plausible rate")


def test_two_jobs_on_one_machine_do_not_meet(sandbox):
    script = sandbox.script(STORE_USER)
    jobs = [
        sandbox.start("--rdzv-backend=c10d", "--rdzv-endpoint=localhost:29400", "--rdzv-id=same", script) for _ in "ab"
    ]
    for job in jobs:
        job.wait_for_output("ready")
    assert len({each["id"] for each in sandbox.json("status", "same")}) == 2

    jobs[0].process.terminate()
    jobs[0].finish(143)
    assert [each["id"] for each in sandbox.json("status")] == [jobs[1].report["id"]]
    (sandbox.folder / "finish").touch()
    assert jobs[1].finish().report["incidents"] == []


def test_nothing_listens_beyond_loopback_and_sockets_are_private(sandbox):
    job = sandbox.start(sandbox.script(STORE_USER))
    job.wait_for_output("ready")

    ours = [process for process in job.processes() if "RANK" not in process.environ()]
    listening = [each for process in ours for each in process.net_connections() if each.status == psutil.CONN_LISTEN]
    assert len(listening) == 1
    assert listening[0].laddr.ip.startswith("127.") or listening[0].laddr.ip == "::1"
    [folder] = Path(sandbox.env["NCCL_SUPERVISOR_RUNTIME_DIR"]).iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    (sandbox.folder / "finish").touch()
    job.finish()
    assert not folder.exists()


def test_text_from_a_worker_stays_text(sandbox):
    message = r"\x1b[2J[bold red]x[/] \udcff\u202e\nsupervisor: job succeeded" + "y" * 50_000
    script = sandbox.script(f"raise ValueError('{message}')", "[red]\x1b]0;title\x07.py")
    job = sandbox.run("--redirects=3", "--log-dir=logs", script, status=1)

    for text in (job.stderr, sandbox.command("incidents").stdout, sandbox.command("status", job.report["job"]).stdout):
        assert "[bold red]x[/]" in text
        assert not re.search("[\x00-\x09\x0b-\x1f\u202e]|^supervisor: job succeeded", text, re.M)
        assert len(text) < 20_000
