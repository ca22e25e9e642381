"""One job through many mixed faults. Checks the verdicts and the weights, and that the launcher does not grow.

python benchmarks/soak.py [--faults 100] [--seed 0]
"""

import argparse
import json
import random
import statistics
import sys
import tempfile
from pathlib import Path

import launchers
import psutil
from launchers import HERE, OURS

RANKS = 3
KINDS = {"kill": "crash", "segfault": "crash", "raise": "crash", "leave": "exit", "lock": "hang", "gil": "hang"}
KINDS |= {"stop": "hang", "wrong op": "mismatch", "crossed groups": "deadlock"}
# What may be added between the soak's second quarter and its last. Incidents are kept, without evidence.
ROOM = {"MiB": 3, "threads": 2, "files": 2, "processes": 0}


def sample(job: psutil.Process) -> dict[str, float]:
    sizes = (job.memory_info().rss / 2**20, job.num_threads(), job.num_fds(), len(launchers.tree(job)))
    return dict(zip(ROOM, sizes, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="gloo", choices=["gloo", "nccl"])
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    dice = random.Random(options.seed)
    # After a pause of 0 there is no standby yet, and after one of 2 s they are still loading.
    plan = [(dice.choice(list(KINDS)), dice.randrange(RANKS), dice.choice([0, 2])) for _ in range(options.faults)]
    words = [*launchers.command(OURS, RANKS, hang_timeout_s=2, restarts=len(plan)), "--max-backoff=0"]
    with tempfile.TemporaryDirectory() as scratch:
        folder, samples = Path(scratch), []
        (folder / "plan.json").write_text(json.dumps(plan))
        with launchers.running([*words, HERE / "jobs/soaked.py", options.backend], folder) as job:
            for attempt in range(len(plan)):
                launchers.wait_for((folder / f"fault {attempt}").exists, job, folder)
                samples.append(sample(job))
            status = job.wait(300)
        incidents = json.loads((folder / "report.json").read_text())["incidents"]
    named = [(each["kind"], each["ranks"]) for each in incidents if each["action"] != "none"]
    right = sum(seen == (KINDS[fault], [rank]) for seen, (fault, rank, _) in zip(named, plan, strict=False))
    print(
        f"{right} of {len(plan)} verdicts right, {len(incidents)} incidents; weights {'wrong' if status else 'right'}"
    )
    quarter, grown = max(len(samples) // 4, 1), []
    for name, room in ROOM.items():
        early, late = ([each[name] for each in part] for part in (samples[quarter : 2 * quarter], samples[-quarter:]))
        print(f"{name:10} {statistics.median(early):5.0f} (at most {max(early):.0f}) in the second quarter, ", end="")
        print(f"{statistics.median(late):.0f} (at most {max(late):.0f}) in the last")
        grown += [name] * (statistics.median(late) > max(early) + room)
    sys.exit(bool(status or grown or right != len(plan) or len(named) != len(plan)))


if __name__ == "__main__":
    main()
