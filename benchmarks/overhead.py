"""Step time while healthy, beside torchrun, with a 95% confidence interval.

    python benchmarks/overhead.py [--backend nccl] [--load tiny] [--launches 6] [--turns 100]

A machine's speed drifts by more than the effect. So the jobs are alive together and take turns of a second, while
every process of the others is stopped. A turn holds all of our periodic work, so the rounds that the machine disturbed
most can be left out: a tenth at each end. One launch can be luckier than another, so the interval is over launches.
"""

import argparse
import contextlib
import itertools
import math
import random
import statistics
import sys
import tempfile
import time
from pathlib import Path

import launchers
from launchers import HERE, OURS

TURN_S = 1.0
WARM_UP_STEPS = 20


def step_times_s(
    variants: dict[str, tuple[str, dict[str, str]]], options: argparse.Namespace
) -> dict[str, list[float]]:
    """Of each variant, turn by turn."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as stack:
        jobs, folders = {}, {name: Path(scratch, name) for name in variants}
        for name in random.sample(list(variants), len(variants)):
            launcher, variables = variants[name]
            words = [*launchers.command(launcher, options.ranks), HERE / "jobs/steps.py"]
            started = launchers.running([*words, options.backend, options.load], folders[name], **variables)
            jobs[name] = stack.enter_context(started)
        for name, job in jobs.items():
            launchers.wait_for(lambda name=name: len(_step_ends(folders[name])) > WARM_UP_STEPS, job, folders[name])
        for name, job in jobs.items():
            if variants[name][0] == OURS:
                launchers.wait_for_standbys(options.ranks, job, folders[name])
        trees = {name: launchers.tree(job) for name, job in jobs.items()}
        for process in itertools.chain(*trees.values()):
            process.suspend()
        turns: dict[str, list[tuple[float, float]]] = {name: [] for name in variants}
        for _ in range(options.turns):
            for name in random.sample(list(variants), len(variants)):
                for process in trees[name]:
                    process.resume()
                began_at = time.monotonic()
                time.sleep(TURN_S)
                turns[name].append((began_at, time.monotonic()))
                for process in trees[name]:
                    process.suspend()
        ends = {name: _step_ends(folders[name]) for name in variants}
        return {name: [_mean_step_s(ends[name], *turn) for turn in turns[name]] for name in variants}


def _step_ends(folder: Path) -> list[float]:
    path = folder / "steps"
    return list(map(float, path.read_text().split("\n")[:-1])) if path.exists() else []


def _mean_step_s(ends: list[float], began_at: float, ended_at: float) -> float:
    """Of the steps that lie wholly within a turn. A mean, since a median would hide a cost that comes now and then."""
    inside = [end for end in ends if began_at < end < ended_at]
    if len(inside) < 2:
        sys.exit("a step is too long here to be measured in turns of a second")
    return (inside[-1] - inside[0]) / (len(inside) - 1)


def _cost_percent(own: list[float], torchruns: list[float]) -> float:
    ratios = sorted(math.log(mine / theirs) for mine, theirs in zip(own, torchruns, strict=True))
    tenth = len(ratios) // 10
    return 100 * math.expm1(statistics.fmean(ratios[tenth : len(ratios) - tenth]))


def _summary(name: str, launches: list[dict[str, list[float]]]) -> str:
    text = f"{name}: {1000 * statistics.median(step_s for times in launches for step_s in times[name]):.3f} ms a step"
    if name == "torchrun" or len(launches) < 2:
        return text
    costs = [_cost_percent(times[name], times["torchrun"]) for times in launches]
    margin = launchers.confidence(costs)
    return (
        f"{text}, {statistics.fmean(costs):+.2f}% ± {margin:.2f}% (launches {min(costs):+.2f}% to {max(costs):+.2f}%)"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--backend", default="gloo", choices=["gloo", "nccl"])
    parser.add_argument("--ranks", type=int, help="2 on Gloo; 1 on NCCL, where ranks that share a GPU slow each other")
    parser.add_argument("--load", default="gpt", choices=["gpt", "tiny"], help="a tiny step is 100 all-reduces")
    parser.add_argument("--launches", type=int, default=6)
    parser.add_argument("--turns", type=int, default=100)
    options = parser.parse_args()
    options.ranks = options.ranks or (1 if options.backend == "nccl" else 2)
    if options.launches < 2:
        parser.error("an interval needs two launches or more")
    variants = {"torchrun": ("torchrun", {}), OURS: (OURS, {})}
    if options.backend == "nccl":
        variants[f"{OURS} without timing"] = (OURS, {"TORCH_NCCL_ENABLE_TIMING": "0"})
    launches = []
    for number in range(1, options.launches + 1):
        launches.append(step_times_s(variants, options))
        launchers.progress(f"launch {number}: {'; '.join(_summary(name, launches) for name in variants)}")
    for name in variants:
        print(_summary(name, launches))


if __name__ == "__main__":
    main()
