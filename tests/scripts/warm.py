"""Says how it was started, then trains until told to fail or to finish. Its settings are in `settings.json`."""

import json
import os
import signal
import sys
import time
from pathlib import Path

print("first line")
seen = {"version": 1, "pid": os.getpid(), "torch_at_start": "torch" in sys.modules, "argv": sys.argv}
seen["variables_at_start"] = dict(os.environ)
seen["oom_score"] = Path("/proc/self/oom_score_adj").read_text()
seen["path"] = sys.path[:]
settings = json.loads(Path("settings.json").read_text())
later = settings.pop("HEAVY_SETTING")
os.environ.update(settings)

from rig import BACKEND, DEVICE, RANK, WORLD, dist, say, step, torch  # noqa: E402

os.environ["HEAVY_SETTING"] = later
import heavy  # noqa: E402

dist.init_process_group(BACKEND)
seen |= {"rank": RANK, "world": WORLD, "threads": torch.get_num_threads(), "gpus": torch.cuda.device_count()}
seen |= {"heavy": heavy.SETTING, "warm": heavy.LOADED_WITHOUT_SCRIPT, "variables": dict(os.environ)}
seen["allocator"] = torch.cuda.get_allocator_backend() if DEVICE.type == "cuda" else None
step()
say(f"seen {json.dumps(seen)}")
finished = torch.zeros(1, device=DEVICE)
while not finished.item():
    if Path(f"kill-{RANK}").exists():
        Path(f"kill-{RANK}").unlink()
        os.kill(os.getpid(), signal.SIGKILL)
    dist.all_reduce(finished.fill_(Path("finish").exists()))
    time.sleep(0.05)
dist.destroy_process_group()
