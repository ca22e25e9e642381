"""What keep() costs and what it saves, beside torchrun with checkpoints, on a job with 3.6 GB of state.

    python benchmarks/keeping.py [--backend nccl] [--kills 20] [--turns 8] [--batches 3 10] [PART ...]

- cost: the step time with and without snapshots, in turns within one process.
- disk: the time of the steps during which --keep-dir is written, beside that of the steps between those writes.
- kills: the work that a kill at a random moment loses, the way back, and the host memory.
- peers: the same kill under torchrun, halfway between checkpoints that are 100 steps apart, and torch's own savers.
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import launchers
import psutil
from launchers import HERE, OURS, confidence, progress, spread

PARTS = ["cost", "disk", "kills", "peers"]
STEPS_SINCE_CHECKPOINT = 50
TURN_S = 4
STAGES = ["group", "model", "keep", "torch.load"]

Event = dict[str, Any]


class Job:
    """A running gpt.py, and what it has logged."""

    def __init__(self, process: psutil.Popen, folder: Path) -> None:
        self.process, self.folder = process, folder

    def events(self, name: str, after: float = 0.0) -> list[Event]:
        path = self.folder / "events.jsonl"
        lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [each for each in map(json.loads, lines) if each["event"] == name and each["at"] > after]

    def wait_for(self, name: str, after: float = 0.0, **least: int) -> Event:
        def found() -> list[Event]:
            return [each for each in self.events(name, after) if all(each[key] >= low for key, low in least.items())]

        launchers.wait_for(found, self.process, self.folder)
        return found()[0]

    def keeping(self) -> dict[str, Any]:
        status = [sys.executable, "-m", "nccl_supervisor", "status", "--json", self.folder.name]
        return json.loads(subprocess.run(status, capture_output=True, check=True).stdout)["jobs"][0]["keeping"] or {}

    def wait_until_settled(self) -> None:
        """Until snapshots come at the pace that their cost allows."""
        launchers.wait_for(lambda: self.keeping().get("cost_s"), self.process, self.folder)

    def kill_and_follow(self) -> dict[str, float]:
        """Seconds, by what they went to."""
        os.kill(self.events("step")[-1]["pid"], signal.SIGKILL)
        killed_at = time.monotonic()
        first_line, begins = self.wait_for("first line", killed_at), self.wait_for("begins", killed_at)
        steps = [each for each in self.events("step") if each["pid"] != begins["pid"]]
        last = steps[-1]
        # Until it has done the step that the kill cut short.
        past = self.wait_for("step", begins["at"], step=last["step"] + 1)
        kept_at = [each["at"] for each in steps if each["step"] == begins["step"]]
        return {
            "past": past["at"] - killed_at,
            "lost steps": last["step"] - begins["step"],
            "lost": killed_at - kept_at[-1] if kept_at else 0.0,
            "until a new worker": first_line["at"] - killed_at,
            "imports": self.events("imported", killed_at)[0]["at"] - first_line["at"],
            **{name: each["seconds"] for name in STAGES for each in self.events(name, killed_at)},
            "first step": self.events("step", begins["at"])[0]["at"] - begins["at"],
        }


@contextlib.contextmanager
def running(launcher: str, options: argparse.Namespace, batches: int, story: str, *flags: str) -> Iterator[Job]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        ours = [f"--job={folder.name}", "--max-backoff=0", *flags] * (launcher == OURS)
        words = [*launchers.command(launcher, 1, restarts=1000), *ours, HERE / "jobs/gpt.py", options.backend]
        with launchers.running([*words, batches, story], folder) as process:
            job = Job(process, folder)
            job.wait_for("step")
            yield job


def measure_cost(options: argparse.Namespace, batches: int) -> float:
    """Returns how long a snapshot blocks training."""
    with running(OURS, options, batches, "turns", "--standby=off") as job:
        job.wait_until_settled()
        (job.folder / "go").touch()
        job.wait_for("step", turn=2 * options.turns + 2)
        steps, keeping = job.events("step"), job.keeping()
    step_s: dict[int, list[float]] = {}
    # A commit's cost falls into the time until the next one.
    for before, after in itertools.pairwise(steps):
        began, ended = (each["at"] - each["commit_s"] for each in (before, after))
        step_s.setdefault(before["turn"], []).append(ended - began)
    means = [statistics.fmean(step_s[turn]) for turn in range(1, 2 * options.turns + 2)]
    # Each turn with snapshots is set against those before and after it, since a GPU slows as it warms.
    extras = [2 * means[index] / (means[index - 1] + means[index + 1]) - 1 for index in range(1, len(means), 2)]
    commits_s = [each["commit_s"] for each in steps if each["turn"] and each["commit_s"] > 0.001] or [0.0]
    share = len(commits_s) / sum(bool(each["turn"]) and each["turn"] % 2 == 0 for each in steps)
    print(f"steps of {statistics.fmean(means[::2]):.3f} s, with a snapshot at {share:.0%} of them:")
    print(f"  step time {statistics.fmean(extras):+.2%} ± {confidence(extras):.2%} in {len(extras)} turns")
    print(f"  commit() with a snapshot {spread([1000 * each for each in commits_s], 'ms')}")
    print(f"  training is held up for {1000 * keeping['cost_s']:.1f} ms by each, all told", flush=True)
    return float(keeping["cost_s"])


def measure_disk(options: argparse.Namespace, batches: int) -> None:
    """A write lasts from when its folder appears until its manifest does."""
    writes: dict[str, list[float]] = {}

    def note_writes() -> bool:
        for step in job.folder.glob("kept/step-*"):
            times = writes.setdefault(step.name, [time.monotonic()])
            if len(times) == 1 and (step / "manifest.json").exists():
                times.append(time.monotonic())
        return sum(len(times) == 2 for times in writes.values()) > options.turns + 1

    with running(OURS, options, batches, "keep", "--standby=off", "--keep-dir=kept", f"--keep-every={TURN_S}") as job:
        launchers.wait_for(note_writes, job.process, job.folder)
        ends = [each["at"] for each in job.events("step")]

    def mean_s(began: float, ended: float, *, touching: bool) -> float:
        steps = itertools.pairwise(ends)
        return statistics.fmean(
            b - a for a, b in steps if (a < ended and b > began if touching else began < a < b < ended)
        )

    spans = [times for times in writes.values() if len(times) == 2]
    between = [mean_s(one[1], other[0], touching=False) for one, other in itertools.pairwise(spans)]
    during = [mean_s(*span, touching=True) for span in spans[1:-1]]
    extras = [2 * own / sum(around) - 1 for own, around in zip(during, itertools.pairwise(between), strict=True)]
    print(f"steps of {statistics.fmean(between):.3f} s, and writes of {spread([b - a for a, b in spans])}:")
    print(
        f"  step time during a write {statistics.fmean(extras):+.2%} ± {confidence(extras):.2%} in {len(extras)} writes"
    )


def measure_kills(options: argparse.Namespace, batches: int) -> list[dict[str, float]]:
    runs, sizes = [], []
    with running(OURS, options, batches, "keep", f"--standby={options.standby}") as job:
        for _ in range(options.kills):
            job.wait_until_settled()
            wait_for_standby(job)
            keeping = job.keeping()
            sizes.append(int(keeping["bytes"]))
            time.sleep(random.random() * int(keeping["every_steps"] or 1) / (keeping["steps_per_s"] or 1))
            runs.append(job.kill_and_follow())
            progress(", ".join(f"{name} {value:.2f}" for name, value in runs[-1].items()))
        restored = sum(each["restored"] for each in job.events("begins"))
    print(f"{len(runs)} kills at {batches} batches a step, {restored} restored from memory:")
    print(f"  whole steps lost {spread([run['lost steps'] for run in runs], 'steps')}")
    print(f"  work lost, with the step under way {spread([run['lost'] for run in runs])}")
    print(f"  host memory {min(sizes):,} to {max(sizes):,} bytes")
    show_way_back(runs)
    return runs


def wait_for_standby(job: Job) -> None:
    def loaded() -> bool:
        worker = job.events("step")[-1]["pid"]
        before = {each: each.cpu_times() for each in launchers.scripts(job.process) if each.pid != worker}
        time.sleep(0.3)
        return bool(before) and all(sum(each.cpu_times()[:2]) - sum(was[:2]) < 0.02 for each, was in before.items())

    launchers.wait_for(loaded, job.process, job.folder)


def measure_peers(options: argparse.Namespace, batches: int) -> dict[str, float]:
    with running("torchrun", options, batches, "checkpoint") as job:
        job.wait_for("step", step=1 + STEPS_SINCE_CHECKPOINT)
        run = job.kill_and_follow()
        savers = {name: [each["seconds"] for each in job.events(name)] for name in ("torch.save", "dcp.async_save")}
        size = (job.folder / "checkpoint.pt").stat().st_size
    print(f"torchrun, with a checkpoint of {size:,} bytes:")
    for name, times in savers.items():
        print(f"  {name} blocks for {spread(times)}")
    show_way_back([run])
    return run | {name: min(times) for name, times in savers.items()}


def show_way_back(runs: list[dict[str, float]]) -> None:
    print(f"  from the kill until past its step {spread([run['past'] for run in runs])}")
    stages = (name for name in runs[0] if name not in ("past", "lost", "lost steps"))
    print(f"  in s: {', '.join(f'{name} {median(runs, name):.2f}' for name in stages)}", flush=True)


def median(runs: list[dict[str, float]], name: str) -> float:
    return statistics.median(run[name] for run in runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--backend", default="gloo", choices=["gloo", "nccl"])
    parser.add_argument("--batches", type=int, nargs="+", default=[3, 10], help="in a step, for each job")
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--turns", type=int, default=8)
    parser.add_argument("--standby", default="gpu", choices=["auto", "gpu"])
    options = parser.parse_args()
    if unknown := set(options.parts) - set(PARTS):
        parser.error(f"unknown parts: {', '.join(unknown)}")
    parts = options.parts or PARTS
    blocked_s = [measure_cost(options, batches) for batches in options.batches if "cost" in parts]
    if "disk" in parts:
        measure_disk(options, options.batches[0])
    kills = [measure_kills(options, batches) for batches in options.batches if "kills" in parts]
    if "peers" in parts:
        peers = measure_peers(options, options.batches[0])
        if blocked_s:
            print(f"dcp.async_save blocks {peers['dcp.async_save'] / max(blocked_s):.0f} times as long as a snapshot")
        if kills:
            print(f"torch.load takes {peers['torch.load'] / median(kills[0], 'keep'):.1f} times as long as keep()")
            print(f"torchrun's way back is {peers['past'] / median(kills[0], 'past'):.1f} times as long as ours")


if __name__ == "__main__":
    main()
