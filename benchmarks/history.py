"""How long `jobs`, `status` and `incidents` take with a small history and with a full one.

Each job is a copy of a real one that has had ten incidents, with their evidence. The two histories take turns, so that
whatever else the machine does weighs on both.
"""

import argparse
import contextlib
import os
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import launchers

from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.server.storage.history import History

SUPERVISOR = [sys.executable, "-m", "nccl_supervisor"]
SIZES = (100, 1000)
INCIDENTS = 10
COMMANDS = ("jobs", "status", "status run7", "incidents", "incidents run7", "incidents script7.py", "jobs --all")
SCRIPT = """
import os, torch, torch.distributed as dist
dist.init_process_group("gloo")
for step in range(50):
    dist.all_reduce(torch.ones(1))
    print("step", step, "." * 100)
if dist.get_rank() == 1:
    raise ValueError("a bad batch")
dist.barrier()
"""


def real_report(folder: Path) -> Report:
    folder.mkdir()
    (folder / "train.py").write_text(SCRIPT)
    with launchers.running(
        [*SUPERVISOR, "run", "--nproc-per-node=2", "--tee=3", "--log-dir=logs", "train.py"], folder
    ) as job:
        job.wait()
    report = History(folder).latest()
    assert report and len(report.incidents) == 1, (folder / "log").read_text()
    report.incidents.extend([report.incidents[0]] * (INCIDENTS - 1))
    return report


def fill(folder: Path, report: Report, jobs: int) -> None:
    history = History(folder)
    for number in range(jobs):
        report.id, report.job, report.script = f"{number:012x}", f"run{number}", f"script{number}"
        report.started_at += 1
        history.save(report)
    assert sum(job.incident_count for job in history.listing(jobs)) == jobs * INCIDENTS


@contextlib.contextmanager
def daemon(folder: Path) -> Iterator[str]:
    with launchers.running(
        [*SUPERVISOR, "serve", "--listen=127.0.0.1:0"], folder, **own_folders(folder / "daemon")
    ) as it:
        while not (found := re.search(r"listening on (\S+);", (folder / "log").read_text())):
            assert it.poll() is None, (folder / "log").read_text()
            time.sleep(0.05)
        yield f"--supervisor={found[1]}"


def own_folders(folder: Path) -> dict[str, str]:
    return {"NCCL_SUPERVISOR_RUNTIME_DIR": str(folder / "runtime"), "NCCL_SUPERVISOR_TOKEN": "benchmark"}


def timed(words: list[str], folder: Path) -> tuple[float, float]:
    """The time on the clock, and the command's CPU time."""
    env = os.environ | own_folders(folder) | {"NCCL_SUPERVISOR_STATE_DIR": str(folder)}
    began, used = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    subprocess.run([*SUPERVISOR, *words], env=env, check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - began, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used


def compare(command: str, flags: dict[Path, list[str]], turns: int) -> str:
    runs: dict[Path, list[tuple[float, float]]] = {folder: [] for folder in flags}
    for _ in range(turns):
        for folder, more in flags.items():
            runs[folder].append(timed([*command.split(), *more], folder))
    small, full = ([statistics.median(each) for each in zip(*times, strict=True)] for times in runs.values())
    parts = (
        f"{name} {small[index]:.2f} s, {full[index]:.2f} s, {full[index] / small[index]:.2f} times"
        for index, name in enumerate(("clock", "CPU"))
    )
    return f"  {command:22}{'; '.join(parts)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=7)
    turns = parser.parse_args().turns
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, contextlib.ExitStack() as daemons:
        report, folders = real_report(Path(scratch, "real")), [Path(scratch, str(size)) for size in SIZES]
        for folder, size in zip(folders, SIZES, strict=True):
            fill(folder, report, size)
        print(f"Medians of {turns} turns, with {SIZES[0]} and {SIZES[1]} jobs of {report.ByteSize() >> 10} KiB each")
        ways = {"From the folder": {folder: [] for folder in folders}}
        ways["From a daemon"] = {folder: [daemons.enter_context(daemon(folder))] for folder in folders}
        for way, flags in ways.items():
            print(way)
            for command in COMMANDS:
                print(compare(command, flags, turns), flush=True)


if __name__ == "__main__":
    main()
