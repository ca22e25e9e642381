"""The CPU and memory that each launcher takes while a job is healthy.

    python benchmarks/footprint.py [--backend nccl] [--ranks 8]

Memory is the unique set size: what would be freed if the process ended.
"""

import argparse
import tempfile
import time
from collections.abc import Iterable
from pathlib import Path

import launchers
import psutil
from launchers import HERE, OURS

SECONDS = 20


def cpu_s(threads: Iterable[Path]) -> float:
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def threads_of(processes: Iterable[psutil.Process]) -> list[Path]:
    return [thread for process in processes for thread in Path(f"/proc/{process.pid}/task").iterdir()]


def memory_mib(processes: Iterable[psutil.Process]) -> float:
    return sum(process.memory_full_info().uss for process in processes) / 2**20


def measure(launcher: str, backend: str, ranks: int, folder: Path) -> None:
    with launchers.running([*launchers.command(launcher, ranks), HERE / "jobs/ddp.py", backend, "-"], folder) as job:
        launchers.wait_for((folder / "first step").exists, job, folder)
        if launcher == OURS:
            launchers.wait_for_standbys(ranks, job, folder)
        scripts, standbys = launchers.scripts(job), launchers.standbys(job)
        own = [each for each in launchers.tree(job) if each not in scripts]
        watchers = [each for each in threads_of(scripts) if (each / "comm").read_text() == "nccl-supervisor\n"]
        groups = [threads_of(own), watchers]
        before = list(map(cpu_s, groups))
        time.sleep(SECONDS)
        shares = [100 * (cpu_s(threads) - was) / SECONDS for threads, was in zip(groups, before, strict=True)]
        print(f"{launcher:12}{len(own):3} processes, {memory_mib(own):4.0f} MiB, {shares[0]:.2f}% of a core")
        if launcher == OURS:
            print(f"  our thread in a worker: {shares[1] / len(watchers):.2f}% of a core")
            print(
                f"  {len(standbys)} standbys of {memory_mib(standbys) / max(len(standbys), 1):.0f} MiB each", flush=True
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="gloo", choices=["gloo", "nccl"])
    parser.add_argument("--ranks", type=int, default=8)
    options = parser.parse_args()
    for launcher in (OURS, "torchrun"):
        with tempfile.TemporaryDirectory() as folder:
            measure(launcher, options.backend, options.ranks, Path(folder))


if __name__ == "__main__":
    main()
