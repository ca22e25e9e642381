"""How long after a new supervisor listens it knows a running job of two nodes again, with no state from the old one."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time

SUPERVISOR = [sys.executable, "-m", "nccl_supervisor"]
OUTAGES_S = [1, 5, 20]


def serve(address: str, state: str) -> tuple[subprocess.Popen[str], str]:
    command = [*SUPERVISOR, "serve", f"--listen={address}", f"--state-dir={state}"]
    daemon = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
    return daemon, re.search(r"listening on (\S+);", daemon.stderr.readline())[1]


def running_job(address: str) -> dict[str, object]:
    while True:
        for job in json.loads(subprocess.check_output([*SUPERVISOR, "status", "--json", f"--supervisor={address}"]))[
            "jobs"
        ]:
            if job["state"] == "running":
                return job


def main(scratch: str) -> None:
    os.environ["NCCL_SUPERVISOR_TOKEN"] = "benchmark"
    daemon, address = serve("127.0.0.1:0", scratch)
    command = [
        *SUPERVISOR,
        "run",
        f"--supervisor={address}",
        "--job=takeover",
        "--nnodes=2",
        "--no-python",
        "sleep",
        "1h",
    ]
    nodes = [subprocess.Popen(command, stderr=subprocess.DEVNULL) for _ in range(2)]
    try:
        running_job(address)
        for outage_s in OUTAGES_S:
            daemon.kill()
            time.sleep(outage_s)
            daemon, _ = serve(address, f"{scratch}/{outage_s}")
            listening_at = time.monotonic()
            attempt = running_job(address)["attempt"]
            print(
                f"away for {outage_s} s: in `status` after {time.monotonic() - listening_at:.2f} s, attempt {attempt}"
            )
    finally:
        for process in [*nodes, daemon]:
            process.terminate()
            process.wait()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
