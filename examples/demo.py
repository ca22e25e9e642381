"""`make demo`: trains through a crash and a hang, and compares the weights with those of a run without faults."""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

HERE = Path(__file__).parent
SUPERVISOR = [sys.executable, "-m", "nccl_supervisor"]
JOB = "demo"
# On a GPU some kernels add in no fixed order, so two healthy runs differ a little too.
TOLERANCE = 1e-3 if torch.cuda.is_available() else 1e-6


def announce(text: str) -> None:
    print(f"\n=== {text}\n", flush=True)


def train(name: str, faults: str, checkpoint: Path, *, quiet: bool = False) -> subprocess.Popen[bytes]:
    flags = [f"--job={name}", "--nproc-per-node=2", "--max-restarts=2", "--hang-timeout=6"]
    script = [str(HERE / "with_faults.py"), faults, str(HERE / "train.py"), f"--checkpoint={checkpoint}"]
    return subprocess.Popen([*SUPERVISOR, "run", *flags, *script], stdout=subprocess.DEVNULL if quiet else None)


def is_hanging() -> bool:
    jobs = json.loads(subprocess.check_output([*SUPERVISOR, "status", "--json"]))["jobs"]
    return any(job["job"] == JOB and "is idle" in "".join(job["waits"]) for job in jobs)


def largest_difference(first: Path, second: Path) -> float:
    ours, theirs = (torch.load(path, map_location="cpu")["model"] for path in (first, second))
    return max((ours[name] - theirs[name]).abs().max().item() for name in ours)


def main(folder: Path) -> int:
    announce("A run without faults, to compare with")
    if train(f"{JOB}-reference", "none", folder / "reference.pt", quiet=True).wait():
        return 1

    announce("The same script again. Rank 1 will crash, and after the restart it will hang")
    job = train(JOB, "faults", folder / "recovered.pt")
    while job.poll() is None and not is_hanging():
        time.sleep(1)
    announce(f"supervisor status {JOB}")
    subprocess.run([*SUPERVISOR, "status", JOB], check=True)
    print(flush=True)
    if job.wait():
        return 1

    announce(f"supervisor incidents {JOB}")
    subprocess.run([*SUPERVISOR, "incidents", JOB], check=True)

    difference = largest_difference(folder / "reference.pt", folder / "recovered.pt")
    verdict = "match" if difference <= TOLERANCE else "DO NOT match"
    announce(f"The weights {verdict} those of the run without faults (largest difference: {difference:g})")
    return int(difference > TOLERANCE)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(main(Path(scratch)))
