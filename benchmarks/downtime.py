"""Downtime beside torchrun, and ft_launcher if it is on PATH: from a fault to the first step after the restart.

    python benchmarks/downtime.py [--backend nccl --ranks 3 --standby gpu] [--repeat 5] [--chart FILE] [FAULT ...]

The launchers take turns, so that all meet the same machine. The fault comes once our standbys have had time to load.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import chart
import launchers
import pynvml
from launchers import HERE, OURS, spread

FAULTS = ["kill", "hang", "trainer", "mismatch", "deadlock"]
HANG_TIMEOUT_S = 4.0

Run = dict[str, float]


def peers_for(fault: str, backend: str) -> list[str]:
    if fault in ("mismatch", "deadlock"):
        return []  # With default timeouts they would take ten minutes or more.
    if fault == "trainer" or backend == "nccl":  # ft_launcher is set up for the plain job on Gloo.
        return ["torchrun"]
    return launchers.installed()[1:]


def measure(launcher: str, fault: str, backend: str, ranks: int, standby: str, folder: Path) -> Run:
    timeout_s = HANG_TIMEOUT_S if fault == "hang" else None
    words: list[object] = [*launchers.command(launcher, ranks, hang_timeout_s=timeout_s)]
    words += [f"--standby={standby}"] * (launcher == OURS)
    if fault == "trainer":
        words += [*["--preload=transformers"] * (launcher == OURS), HERE / "jobs/trainer.py", backend]
    else:
        words += [HERE / "jobs/ddp.py", backend, fault, *[timeout_s] * bool(timeout_s and launcher == "torchrun")]

    def at(event: str) -> float:
        launchers.wait_for((folder / event).exists, job, folder)
        return float((folder / event).read_text())

    launched_at = time.monotonic()
    with launchers.running(words, folder, HF_HUB_OFFLINE="1") as job:
        launch_s = at("first step") - launched_at
        if launcher == OURS:
            before = _gpu_mebibytes() if standby == "gpu" else 0
            launchers.wait_for_standbys(ranks, job, folder)
            if before:
                launchers.progress(f"a standby holds {(_gpu_mebibytes() - before) // ranks} MiB of the GPU")
        time.sleep(random.random())  # Every launcher has polls, and the fault must not keep time with them.
        (folder / "go").touch()
        began_at = at("fault") + (timeout_s or 0)
        run = {"launch": launch_s, "downtime": at("first step again") - began_at}
        run["until a new worker"] = at("first line again") - began_at
        run["imports"] = at("imported again") - at("first line again")
        run["set-up and first step"] = at("first step again") - at("imported again")
        if launcher == OURS:
            launchers.wait_for(lambda: _phases(folder)["first_collective_s"], job, folder)
            run |= _phases(folder)
    return run


def _gpu_mebibytes() -> int:
    pynvml.nvmlInit()
    return int(pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used) >> 20


def _phases(folder: Path) -> Run:
    incidents = json.loads((folder / "report.json").read_text())["incidents"]
    [acted_on] = [incident for incident in incidents if incident["action"] != "none"]
    return dict(acted_on["phases"])


def show(fault: str, runs: dict[str, list[Run]]) -> None:
    ours = statistics.median(run["downtime"] for run in runs[OURS])
    print(f"{fault}{', less the timeout' * (fault == 'hang')}")
    for launcher, own in runs.items():
        times = [run["downtime"] for run in own]
        ratio = f"  {statistics.median(times) / ours:.1f} times ours" * (launcher != OURS)
        print(f"  {launcher:12}{spread(times)}{ratio}; launch to first step {spread([r['launch'] for r in own])}")
    phases = (name for name in runs[OURS][0] if name.endswith("_s"))
    medians = (f"{name[:-2]} {statistics.median(run[name] for run in runs[OURS]):.2f}" for name in phases)
    print(f"  our phases, in s: {', '.join(medians)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("faults", nargs="*", metavar="FAULT", help=f"any of {', '.join(FAULTS)}")
    parser.add_argument("--backend", default="gloo", choices=["gloo", "nccl"])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--standby", default="auto", choices=["auto", "gpu"])
    parser.add_argument("--repeat", type=int, default=3)
    parser.add_argument("--chart", type=Path, help="write an SVG chart of the faults that have peers")
    options = parser.parse_args()
    if unknown := set(options.faults) - set(FAULTS):
        parser.error(f"unknown faults: {', '.join(unknown)}")
    results: dict[str, dict[str, list[Run]]] = {}
    for fault in options.faults or FAULTS:
        runs = results[fault] = defaultdict(list)
        for _ in range(options.repeat):
            for launcher in (OURS, *peers_for(fault, options.backend)):
                with tempfile.TemporaryDirectory() as folder:
                    run = measure(launcher, fault, options.backend, options.ranks, options.standby, Path(folder))
                runs[launcher].append(run)
                launchers.progress(f"{fault} under {launcher}: {runs[launcher][-1]['downtime']:.2f} s")
        show(fault, runs)
    if options.chart:
        options.chart.write_text(chart.svg({fault: runs for fault, runs in results.items() if len(runs) > 1}))


if __name__ == "__main__":
    main()
