"""What the checks for silent faults add to the step time of a job that calls keep(), with a 95% confidence interval.

    python benchmarks/checks.py [--backend nccl] [--rounds 300]

One job takes turns of 0.5 s without the checks, with those that run at every step or snapshot, and with one read of a
full recorder besides. A read comes once in 24 s, so its turns count for that share.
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
    steady = [100 * (each["on"] / each["off"] - 1) for each in rounds]
    reads_s = [each["read"] - each["on"] for each in rounds if "read" in each]
    reads = [100 * read_s / USUAL_S for read_s in reads_s]
    total, margin = statistics.fmean(steady) + statistics.fmean(reads), math.hypot(*map(confidence, (steady, reads)))
    step_s = statistics.median(each["off"] / each["steps"] for each in rounds)
    print(f"{1000 * step_s:.1f} ms a step without the checks")
    print(f"losses, checksums and arguments: {statistics.fmean(steady):+.2f}% ± {confidence(steady):.2f}%")
    print(f"a read holds up training for {1000 * statistics.fmean(reads_s):.0f} ± {1000 * confidence(reads_s):.0f} ms")
    print(f"all checks: {total:+.2f}% ± {margin:.2f}%")


if __name__ == "__main__":
    main()
