"""How long after PyTorch's watchdog changes its error state the supervisor has a verdict with it as evidence.

Needs a GPU. The timeouts are an hour, so only the watchdog's report can lead to the verdict.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

WORKER = """
import datetime, os, sys, threading, time
rank = int(os.environ["RANK"])
os.environ.update(NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_HOSTID=f"bench{rank}")
import torch, torch.distributed as dist

dist.init_process_group("nccl")
tensor = torch.ones(8, device="cuda")
dist.all_reduce(tensor)
tensor[0].item()
backend = dist.group.WORLD._get_backend(tensor.device)

def note_the_change():
    while backend.get_error().name == "SUCCESS":
        time.sleep(0.002)
    print(time.time(), flush=True)

if rank == 1:
    time.sleep(0.3)
    os._exit(0) if sys.argv[1] == "COMM_ERROR" else threading.Event().wait()
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
threading.Thread(target=note_the_change, daemon=True).start()
dist.all_reduce(tensor)
tensor[0].item()
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        worker, report = Path(scratch, "worker.py"), Path(scratch, "report.json")
        worker.write_text(WORKER)
        flags = ["--nproc-per-node=2", "--hang-timeout=1h", "--busy-timeout=1h", f"--report={report}"]
        env = {**os.environ, "NCCL_SUPERVISOR_STATE_DIR": scratch}
        for state in ("COMM_ERROR", "TIMEOUT"):
            command = [sys.executable, "-m", "nccl_supervisor", "run", *flags, worker, state]
            changed_at = float(subprocess.run(command, env=env, capture_output=True, text=True).stdout)
            [incident] = json.loads(report.read_text())["incidents"]
            reported = {seen["heartbeat"]["watchdog_error"] for seen in incident["evidence"]["ranks"]} - {""}
            print(
                f"{state}: `{incident['kind']}` after {incident['at'] - changed_at:.2f} s, with {reported} as evidence"
            )


if __name__ == "__main__":
    main()
