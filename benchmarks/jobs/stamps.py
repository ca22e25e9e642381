"""What the benchmarks' jobs share. Import it first: it notes the script's first line."""

import os
import time
from pathlib import Path

RANK = int(os.environ["RANK"])
# NCCL lets ranks share a GPU only if they seem to be on different machines.
os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1", NCCL_HOSTID=f"bench{RANK}")
RESTARTED = Path("fault").exists()


def stamp(event: str) -> None:
    """A file of that name, which holds the time at which the first rank got here."""
    name = f"{event} again" if RESTARTED else event
    if not os.path.exists(name):
        Path(f".{RANK}").write_text(str(time.monotonic()))
        os.replace(f".{RANK}", name)


stamp("first line")
