"""Helpers for tests of a sidecar whose worker needs no torch."""

import sys

from support.sandbox import REPOSITORY

WAITS = "import os, time\nprint('up')\nwhile not os.path.exists('go'):\n    time.sleep(0.05)\n"


def worker(sandbox, folder, text, prefix=()):
    """One that starts as torchrun's do, and looks for the socket `s` in the folder."""
    env = {"RANK": "0", "WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "x", "NCCL_SUPERVISOR_SOCKET": f"{folder}/s"}
    env["PYTHONPATH"] = str(REPOSITORY / "src/nccl_supervisor/ncclext/boot")
    return sandbox.spawn(*prefix, sys.executable, "-uc", text, env=env, start_new_session=True)


def is_running(sidecar):
    return sidecar.report_path.exists() and sidecar.report["state"] == "running"
