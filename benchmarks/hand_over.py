"""How fast a node that gets SIGTERM gives its kept state to a spare, beside a plain TCP copy. All of it is on loopback.

python benchmarks/hand_over.py [--gib 2] [--runs 5] [--tls]
"""

import argparse
import contextlib
import json
import mmap
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import launchers
import psutil
from launchers import HERE, progress, spread

SUPERVISOR = [sys.executable, "-m", "nccl_supervisor"]
GIB = 1 << 30


def plain_copies_s(size: int) -> tuple[float, float]:
    """Into a fresh buffer, as a spare's is, and then into the same one again."""
    source, target = b"\1" * size, memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE))
    return plain_copy_s(source, target), plain_copy_s(source, target)


def plain_copy_s(source: bytes, target: memoryview) -> float:
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()) as sender:
        began = time.monotonic()
        threading.Thread(target=sender.sendall, args=(source,)).start()
        with server.accept()[0] as receiver:
            while target:
                target = target[receiver.recv_into(target) :]
        return time.monotonic() - began


def held_bytes(agent: psutil.Process) -> int:
    """Its memory files and its own memory."""
    with contextlib.suppress(OSError, psutil.Error):
        files = (path for path in Path(f"/proc/{agent.pid}/fd").iterdir() if "memfd:" in os.readlink(path))
        return sum(path.stat().st_blocks * 512 for path in files) + int(agent.memory_info().rss)
    return 0


def make_certificate(folder: Path) -> tuple[list[str], list[str]]:
    """The flags of the supervisor's host, and those of everyone."""
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=head -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout", "key", "-out", "pem"], cwd=folder, check=True, capture_output=True)
    return [f"--tls-cert={folder}/pem", f"--tls-key={folder}/key"], [f"--tls-ca={folder}/pem"]


def measure(options: argparse.Namespace, folder: Path, stack: contextlib.ExitStack) -> None:
    size, (hosts_flags, flags) = options.gib * GIB, make_certificate(folder) if options.tls else ([], [])
    with socket.create_server(("127.0.0.1", 0)) as unused:
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    meeting = [
        "--nnodes=2",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={address}",
        "--max-restarts=99",
        "--max-backoff=0",
    ]

    def start(number: int, *more: str) -> psutil.Popen:
        words = [*SUPERVISOR, "run", *meeting, *flags, *more, "--standby=off", f"--keep-memory={3 * options.gib}G"]
        node = stack.enter_context(launchers.running([*words, HERE / "jobs/large.py", size], folder / str(number)))
        launchers.wait_for(lambda: "starting" in log(number), node, folder / str(number))
        return node

    def log(number: int) -> str:
        return (folder / str(number) / "log").read_text()

    def has_new_work(attempt: int) -> bool:
        status = subprocess.run(
            [*SUPERVISOR, "status", "--json", f"--supervisor={address}", *flags], capture_output=True
        )
        report = json.loads(status.stdout)["jobs"][0]
        keeping = report["keeping"] or {}
        began_at = int((keeping.get("resumption") or {}).get("step", 0))
        return bool(report["attempt"] == attempt and int(keeping.get("kept_step") or 0) > began_at)

    host, giver = start(0, "--node-rank=0", *hosts_flags), start(1)
    ours, plain, again, peaks = [], [], [], []
    for run in range(options.runs):
        launchers.wait_for(lambda run=run: has_new_work(run), host, folder / "0")  # type: ignore[misc]
        taker = start(run + 2)
        launchers.wait_for(lambda run=run: "as a spare" in log(run + 2), host, folder / "0")  # type: ignore[misc]
        fresh_s, again_s = plain_copies_s(size)
        plain.append(options.gib / fresh_s)
        again.append(options.gib / again_s)
        giver.terminate()
        peak = 0
        while not (took := re.search(r"took .* in ([\d.]+) s", log(run + 2))):
            peak = max(peak, held_bytes(giver), held_bytes(taker))
            if host.poll() is not None or "not from memory" in log(0):
                sys.exit(log(0))
            time.sleep(0.1)
        ours.append(options.gib / float(took[1]))
        peaks.append(max(peak, held_bytes(taker)) / size)
        progress(f"{ours[-1]:.2f} GiB/s, and a plain copy {plain[-1]:.2f}")
        giver = taker
    print(f"hand-over of {options.gib} GiB {spread(ours, 'GiB/s')}")
    print(f"plain TCP copy     {spread(plain, 'GiB/s')}")
    print(f"  into used memory {spread(again, 'GiB/s')}")
    print(f"ratio {statistics.median(ours) / statistics.median(plain):.2f}")
    print(f"the most that either agent held was {max(peaks):.2f} times the state")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gib", type=int, default=2)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--tls", action="store_true", help="for the hand-over, and not for the plain copy")
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        measure(parser.parse_args(), Path(folder), stack)


if __name__ == "__main__":
    main()
