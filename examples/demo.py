"""`make demo`: trains through a crash and a hang, and compares the weights with those of a run without faults."""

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
    flags = [
        f"--job={name}",
        "--nproc-per-node=2",
        f"--max-restarts={0 if faults == 'none' else 2}",
        "--hang-timeout=10",
    ]
    script = [str(HERE / "with_faults.py"), faults, str(HERE / "train.py"), f"--checkpoint={checkpoint}"]
    return subprocess.Popen([*SUPERVISOR, "run", *flags, *script], stdout=subprocess.DEVNULL if quiet else None)


def status() -> str:
    return subprocess.run([*SUPERVISOR, "status", JOB], capture_output=True, text=True).stdout


def largest_difference(first: Path, second: Path) -> float:
    ours, theirs = (torch.load(path, map_location="cpu")["model"] for path in (first, second))
    return max((ours[name] - theirs[name]).abs().max().item() for name in ours)


def main(folder: Path) -> int:
    announce("A run without faults, to compare with")
    if train(f"{JOB}-reference", "none", folder / "reference.pt", quiet=True).wait():
        return 1

    announce("The same script again. Rank 1 will crash, and after the restart it will hang")
    job = train(JOB, "faults", folder / "recovered.pt")
    while "in wait_for_storage" not in (shown := status()) and job.poll() is None:
        time.sleep(1)
    announce(f"supervisor status {JOB}")
    print(shown, flush=True)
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
