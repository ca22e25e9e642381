"""Downtime after a killed worker, beside torchrun: from the kill to the first step of the next attempt.

python benchmarks/downtime.py [--backend nccl] [--ranks 4] [--repeat 5]
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

LAUNCHERS = {"supervisor": ["-m", "nccl_supervisor", "run"], "torchrun": ["-m", "torch.distributed.run"]}

WORKER = """
import os, signal, sys, time
rank = int(os.environ["RANK"])
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_HOSTID=f"bench{rank}")
import torch, torch.distributed as dist

device = "cuda" if sys.argv[1] == "nccl" else "cpu"
dist.init_process_group(sys.argv[1])
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
restarted = os.environ["TORCHELASTIC_RESTART_COUNT"] != "0"
for step in range(30):
    loss = model(torch.ones(8, 64, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
    if rank == 1 and step == (0 if restarted else 20):
        print("at", time.monotonic(), flush=True)
        if not restarted:
            os.kill(os.getpid(), signal.SIGKILL)
    time.sleep(0.02)
dist.destroy_process_group()
"""


def downtime_s(launcher: list[str], backend: str, ranks: int, folder: Path) -> float:
    flags = ["--standalone", f"--nproc-per-node={ranks}", "--max-restarts=1", str(folder / "worker.py"), backend]
    # Without this setting torchrun's restarted workers read the last attempt's store, and fail.
    env = {**os.environ, "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", "NCCL_SUPERVISOR_STATE_DIR": str(folder)}
    result = subprocess.run([sys.executable, *launcher, *flags], env=env, capture_output=True, text=True, check=True)
    killed_at, back_at = (float(line[3:]) for line in result.stdout.splitlines() if line.startswith("at "))
    return back_at - killed_at


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", default="gloo", choices=["gloo", "nccl"])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--repeat", type=int, default=5)
    options = parser.parse_args()
    times: dict[str, list[float]] = {name: [] for name in LAUNCHERS}
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "worker.py").write_text(WORKER)
        for _ in range(options.repeat):  # Interleaved, so that both meet the same machine.
            for name, launcher in LAUNCHERS.items():
                times[name].append(downtime_s(launcher, options.backend, options.ranks, Path(scratch)))
    for name, seconds in times.items():
        print(f"{name:10}  median {statistics.median(seconds):5.2f} s  ({min(seconds):.2f} to {max(seconds):.2f})")


if __name__ == "__main__":
    main()
