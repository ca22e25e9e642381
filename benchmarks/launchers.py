"""What the benchmarks share: the launchers with their best settings, and how figures are summed up."""

import contextlib
import math
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

HERE = Path(__file__).parent
OURS = "supervisor"
# Student's t for 95%, by degrees of freedom.
T = {1: 12.71, 2: 4.3, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 9: 2.26, 15: 2.13, 30: 2.04}


def installed() -> list[str]:
    return [OURS, "torchrun", *["ft_launcher"] * bool(shutil.which("ft_launcher"))]


def command(launcher: str, ranks: int, *, hang_timeout_s: float | None = None, restarts: int = 1) -> list[str]:
    """torchrun has no hang timeout of its own. The script gives its group one."""
    shape = ["--standalone", f"--nproc-per-node={ranks}", f"--max-restarts={restarts}"]
    if launcher == OURS:
        timeout = [f"--hang-timeout={hang_timeout_s}"] if hang_timeout_s else []
        return [sys.executable, "-m", "nccl_supervisor", "run", *shape, "--report=report.json", *timeout]
    if launcher == "torchrun":
        return [sys.executable, "-m", "torch.distributed.run", *shape]
    checks = ["--monitor-interval=0.05", "--ft-workload-check-interval=0.1", "--workers-stop-timeout=1"]
    timeouts = [f"--ft-rank-heartbeat-timeout={hang_timeout_s or 60}", "--ft-initial-rank-heartbeat-timeout=120"]
    return ["ft_launcher", *shape, *checks, *timeouts, "--ft-gpu-memory-reclaim-timeout=0"]


@contextlib.contextmanager
def running(words: Sequence[object], folder: Path, **variables: str) -> Iterator[psutil.Popen]:
    """Its output goes to `folder`/log. Whatever is left of it at the end is killed."""
    env = {**os.environ, "NCCL_SUPERVISOR_STATE_DIR": str(folder), "OMP_NUM_THREADS": "1", **variables}
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # Without it torchrun's restarts fail.
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "log", "w") as log:
        process = psutil.Popen(list(map(str, words)), cwd=folder, env=env, stdout=log, stderr=subprocess.STDOUT)
    try:
        yield process
    finally:
        for each in tree(process):
            with contextlib.suppress(psutil.Error):
                each.kill()
        process.wait()


def tree(process: psutil.Process) -> list[psutil.Process]:
    try:
        return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []


def wait_for(condition: Callable[[], object], process: psutil.Popen, folder: Path, limit_s: float = 300) -> None:
    deadline = time.monotonic() + limit_s
    while True:
        alive = process.poll() is None
        if condition():
            return
        if not alive or time.monotonic() > deadline:
            sys.exit(f"the job {'is stuck' if alive else 'has ended'}:\n{(folder / 'log').read_text()[-3000:]}")
        time.sleep(0.1)


def scripts(job: psutil.Process) -> list[psutil.Process]:
    """The workers and their standbys, which every launcher runs as `python -u`."""
    found = []
    for process in tree(job):
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[1:2] == ["-u"]:
                found.append(process)
    return found


def standbys(job: psutil.Process) -> list[psutil.Process]:
    """Only before the first restart, since a process keeps the environment that it was started with."""
    return [each for each in scripts(job) if "NCCL_SUPERVISOR_STANDBY_FD" in each.environ()]


def wait_for_standbys(ranks: int, job: psutil.Popen, folder: Path) -> None:
    """One that has loaded uses no CPU."""

    def loaded() -> bool:
        before = {each: each.cpu_times() for each in standbys(job)}
        time.sleep(0.5)
        return len(before) == ranks and all(each.cpu_times() == was for each, was in before.items())

    wait_for(loaded, job, folder)


def progress(text: str) -> None:
    """A benchmark takes minutes, and one that is cut short should not lose what it has measured."""
    print(f"... {text}", file=sys.stderr, flush=True)


def confidence(values: Sequence[float]) -> float:
    """Half the width of the 95% confidence interval of their mean."""
    return T[max(freedom for freedom in T if freedom < len(values))] * statistics.stdev(values) / math.sqrt(len(values))


def spread(values: Sequence[float], unit: str = "s") -> str:
    return f"{statistics.median(values):6.2f} {unit} ({min(values):.2f} to {max(values):.2f})"
