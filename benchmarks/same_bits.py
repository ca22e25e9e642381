"""One job that calls keep(), through many kills and hangs at random moments. Checks its bits, and the host memory.

    python benchmarks/same_bits.py [--backend nccl] [--faults 300] [--seed 0]

A third of the faults are aimed at snapshots, and a sixth at restores. The job has no checkpoint of its own.
"""

import argparse
import collections
import contextlib
import json
import random
import sys
import tempfile
import time
from pathlib import Path

import launchers
import psutil
from launchers import HERE, OURS

RANKS = 2  # With more, DDP may sum in another order in an attempt's first step.
LONGEST_DELAY_S = {"training": 0.05, "snapshot": 0.02, "restore": 0.06}


def make_plan(faults: int, dice: random.Random) -> list[dict[str, object]]:
    plan: list[dict[str, object]] = []
    for number in range(faults):
        during = dice.choices(list(LONGEST_DELAY_S), [3, 2, 1 if number else 0])[0]
        kind, delay_s = dice.choice(["kill", "kill", "stop", "lock"]), dice.uniform(0, LONGEST_DELAY_S[during])
        # The ranks take turns. The same fault twice, with no progress, would rightly end the trust in the kept state.
        rank, after_steps = number % RANKS, dice.randint(1, 12) + 20 * (not number)
        plan.append({"during": during, "kind": kind, "delay_s": delay_s, "rank": rank, "after_steps": after_steps})
    return plan


def held_bytes(job: psutil.Process) -> int:
    """Pages that the kernel has really given to the agent's anonymous files."""
    total = 0
    for link in Path(f"/proc/{job.pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            total += link.stat().st_blocks * 512 * ("memfd:" in str(link.readlink()))
    return total


def digests(folder: Path) -> list[tuple[int, ...]]:
    return [tuple(map(int, line.split())) for line in (folder / "digests").read_text().splitlines()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="gloo", choices=["gloo", "nccl"])
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    plan, script = make_plan(options.faults, random.Random(options.seed)), [HERE / "jobs/broken.py", options.backend]
    words = [
        *launchers.command(OURS, RANKS, hang_timeout_s=2, restarts=len(plan)),
        "--max-backoff=0",
        "--busy-timeout=20",
    ]
    with tempfile.TemporaryDirectory() as broken_name, tempfile.TemporaryDirectory() as whole_name:
        broken, whole, samples, told = Path(broken_name), Path(whole_name), [], 0
        (broken / "plan.json").write_text(json.dumps(plan))
        with launchers.running([*words, *script], broken) as job:
            while job.poll() is None:
                with contextlib.suppress(psutil.Error, OSError):
                    samples.append((held_bytes(job), job.memory_info().rss, job.num_fds()))
                if (restarts := (broken / "log").read_text().count("  restarting (")) >= told + len(plan) / 10:
                    told = restarts
                    launchers.progress(f"{restarts} of {len(plan)} faults")
                time.sleep(1)
        if job.returncode:
            sys.exit(f"the job has failed:\n{(broken / 'log').read_text()[-3000:]}")
        incidents = json.loads((broken / "report.json").read_text())["incidents"]
        seen = digests(broken)
        (whole / "plan.json").write_text("[]")
        (whole / "steps").write_text(str(max(step for _, step, _ in seen)))
        with launchers.running([*launchers.command("torchrun", RANKS), *script], whole) as job:
            job.wait()
        right = set(digests(whole))
    wrong = [each for each in seen if each not in right]
    faults = [each for each in incidents if each["action"] != "none"]
    resumed = [each["resumption"] for each in faults if each["resumption"]]
    sources = collections.Counter(each["reason"] or "from memory" for each in resumed)
    print(
        f"{len(faults)} faults in {max(step for _, step, _ in seen)} steps: {len(wrong)} of {len(seen)} digests wrong"
    )
    print(f"resumed: {dict(sources)}; {len(faults) - len(resumed)} attempts were broken before that")
    quarter = max(len(samples) // 4, 1)
    for name, part in (("second", samples[quarter : 2 * quarter]), ("last", samples[-quarter:])):
        held, own, files = map(max, zip(*part, strict=True))
        print(
            f"at most in the {name} quarter: {held:,} bytes kept, {own >> 20} MiB of the launcher's own, {files} files"
        )
    sys.exit(bool(wrong) or len(faults) != len(plan) or set(sources) != {"from memory"})


if __name__ == "__main__":
    main()
