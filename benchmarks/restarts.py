"""One job through many restarts under a daemon. Checks that its launcher and the daemon grow only by its record.

python benchmarks/restarts.py [--restarts 1000]
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
from pathlib import Path

import launchers
import psutil
from launchers import HERE, OURS

SAMPLES = 20
WARM_UP = SAMPLES // 10
SETTLE_S = 0.5
# What may be added from the end of the first tenth to the end of the run, besides the record.
ROOM = {"MiB": 2, "threads": 2, "descriptors": 2}
# A report holds up to 1,000 incidents, and each process has a few copies of it.
RECORD_MIB_EACH = 20 / 1024
MAX_INCIDENTS = 1000


def sample(process: psutil.Process) -> dict[str, float]:
    return dict(zip(ROOM, (process.memory_info().rss / 2**20, process.num_threads(), process.num_fds()), strict=True))


def measure(restarts: int, folder: Path) -> dict[str, list[dict[str, float]]]:
    every, log = restarts // SAMPLES, folder / "daemon" / "log"
    serve = [sys.executable, "-m", "nccl_supervisor", "serve", "--listen=127.0.0.1:0", "--http=127.0.0.1:0"]
    with launchers.running(serve, log.parent, NCCL_SUPERVISOR_TOKEN="benchmark") as daemon:
        launchers.wait_for(lambda: "listening on" in log.read_text(), daemon, log.parent)
        address = re.findall(r"listening on ([\d.:]+)", log.read_text())[0]
        flags = [f"--supervisor={address}", "--max-backoff=0", "--tee=3", "--log-dir=logs"]
        words = [*launchers.command(OURS, 2, restarts=restarts), *flags, HERE / "jobs/short_lived.py", restarts, every]
        with launchers.running(words, folder, NCCL_SUPERVISOR_TOKEN="benchmark") as job:
            samples: dict[str, list[dict[str, float]]] = {"agent": [], "daemon": []}
            for attempt in range(0, restarts + 1, every):
                launchers.wait_for((folder / f"paused {attempt}").exists, job, folder)
                time.sleep(SETTLE_S)
                samples["agent"].append(sample(job))
                samples["daemon"].append(sample(daemon))
                launchers.progress(f"{attempt}: " + "; ".join(text(each[-1]) for each in samples.values()))
                (folder / f"measured {attempt}").touch()
            if job.wait(300) or json.loads((folder / "report.json").read_text())["restarts"] != restarts:
                sys.exit(f"the job did not succeed after {restarts} restarts")
    return samples


def text(sizes: dict[str, float]) -> str:
    return ", ".join(f"{size:.1f} {name}".replace(".0 ", " ") for name, size in sizes.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--restarts", type=int, default=1000, help=f"at least {SAMPLES}")
    restarts = max(parser.parse_args().restarts, SAMPLES)
    with tempfile.TemporaryDirectory() as folder:
        measured = measure(restarts, Path(folder))
    grown, every = [], restarts // SAMPLES
    first, last = (WARM_UP + 1) * every, (SAMPLES - 1) * every  # The middle of each three samples.
    record = {"MiB": RECORD_MIB_EACH * (min(last, MAX_INCIDENTS) - min(first, MAX_INCIDENTS))}
    for process, samples in measured.items():
        early, late = (
            {name: statistics.median(each[name] for each in samples[start : start + 3]) for name in ROOM}
            for start in (WARM_UP, SAMPLES - 2)
        )
        each_kib = (late["MiB"] - early["MiB"]) * 1024 / (last - first)
        print(f"{process:7} at restart {first}: {text(early)}; at {last}: {text(late)}; {each_kib:.1f} KiB a restart")
        grown += [f"{process} {name}" for name in ROOM if late[name] > early[name] + ROOM[name] + record.get(name, 0)]
    sys.exit(f"these have grown: {', '.join(grown)}" if grown else 0)


if __name__ == "__main__":
    main()
