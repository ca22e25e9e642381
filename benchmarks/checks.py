"""What the checks for silent faults add to the step time of a job that calls keep(), with a 95% confidence interval.

    python benchmarks/checks.py [--backend nccl] [--rounds 300]

One job takes turns of 0.5 s without the checks, with those that run at every step or snapshot, and with one read of a
full recorder besides. A read comes once in 24 s, so its turns count for that share. The rounds that the machine
disturbed most are left out: a fifth at each end.
"""

import argparse
import json
import math
import statistics
import subprocess
import tempfile

import launchers
from launchers import HERE, OURS, confidence

from nccl_supervisor.ncclext.checks.schedule import USUAL_S


def _trimmed(values: list[float]) -> tuple[float, float]:
    """The mean without a fifth at each end, and its interval from the winsorized values."""
    values, cut = sorted(values), len(values) // 5
    kept = values[cut : len(values) - cut]
    return statistics.fmean(kept), confidence([*kept, *kept[:1] * cut, *kept[-1:] * cut]) * len(values) / len(kept)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="gloo", choices=["gloo", "nccl"])
    parser.add_argument("--rounds", type=int, default=300)
    options = parser.parse_args()
    if options.rounds < 6:
        parser.error("an interval needs six rounds or more")
    words = [*launchers.command(OURS, 1 if options.backend == "nccl" else 2), "--standby=off", HERE / "jobs/checked.py"]
    with tempfile.TemporaryDirectory() as folder:
        arguments = list(map(str, [*words, options.backend, options.rounds]))
        output = subprocess.run(arguments, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
    rounds = [json.loads(line) for line in output.splitlines() if line.startswith("{")]
    steady, steady_margin = _trimmed([100 * (each["on"] / each["off"] - 1) for each in rounds])
    read_s, read_margin_s = _trimmed([each["read"] - each["on"] for each in rounds if "read" in each])
    total, margin = steady + 100 * read_s / USUAL_S, math.hypot(steady_margin, 100 * read_margin_s / USUAL_S)
    step_s = statistics.median(each["off"] / each["steps"] for each in rounds)
    print(f"{1000 * step_s:.1f} ms a step without the checks")
    print(f"losses, checksums and arguments: {steady:+.2f}% ± {steady_margin:.2f}%")
    print(f"a read holds up training for {1000 * read_s:.0f} ± {1000 * read_margin_s:.0f} ms")
    print(f"all checks: {total:+.2f}% ± {margin:.2f}%")


if __name__ == "__main__":
    main()
