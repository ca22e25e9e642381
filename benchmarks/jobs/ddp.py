"""ddp.py BACKEND FAULT [GROUP_TIMEOUT]: a small DDP job. Once the file `go` appears, rank 1 has the fault."""

from stamps import RANK, RESTARTED, stamp  # noqa: I001

import datetime
import os
import signal
import sys
import threading
import time

import torch
import torch._dynamo  # DDP would load it, and it belongs with the imports.
import torch.distributed as dist

stamp("imported")
backend, fault = sys.argv[1:3]
device = "cuda" if backend == "nccl" else "cpu"
timeout = datetime.timedelta(seconds=float(sys.argv[3])) if sys.argv[3:] else None
dist.init_process_group(backend, timeout=timeout)
other = dist.new_group() if fault == "deadlock" else None
if other:
    dist.all_reduce(torch.ones(1, device=device), group=other)  # NCCL connects at the first use.
monitor = None
if "FT_RANK_MONITOR_IPC_SOCKET" in os.environ:  # ft_launcher sees a hang only by the script's own heartbeats.
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    monitor = RankMonitorClient()
    monitor.init_workload_monitoring()
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(64, 64).to(device))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)


def go_wrong(flag: torch.Tensor) -> None:
    if RANK == 1:
        stamp("fault")
    if fault == "mismatch":
        dist.broadcast(flag, 0) if RANK == 1 else dist.all_reduce(flag)
    elif fault == "deadlock":
        dist.all_reduce(flag, group=other if RANK == 1 else None)
    elif RANK == 1:
        os.kill(os.getpid(), signal.SIGKILL) if fault == "kill" else threading.Event().wait()
    flag.item()


while True:
    loss = model(torch.ones(8, 64, device=device)).square().mean()
    loss.backward()
    optimizer.step()
    loss.item()
    stamp("first step")
    if monitor:
        monitor.send_heartbeat()
    time.sleep(0.05)
    flag = torch.tensor([float(os.path.exists("go") and not RESTARTED)], device=device)
    dist.all_reduce(flag)
    if flag.item():
        go_wrong(flag)
