"""The check of `supervisor doctor` that watching works on the installed torch: a real job, with a rank that is late."""

from __future__ import annotations

import json
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from nccl_supervisor.agent.probes import doctor_checks
from nccl_supervisor.agent.probes.health import Check, Outcome
from nccl_supervisor.proto.text import plain

_SUBJECT = "watching"
_SCRIPT = Path(doctor_checks.__file__).parents[1] / "helpers" / "late_rank.py"
_FLAGS = ("--standalone", "--nproc-per-node=2", "--hang-timeout=2", "--standby=off")
# The user's settings would send this job to their supervisor, history and webhook.
_LAUNCHERS_VARIABLES = ("NCCL_SUPERVISOR_", "PET_")
_GPU_IS_EXCLUSIVE = "busy or unavailable"


async def check(environment: Mapping[str, str], timeout_s: float) -> Check:
    with tempfile.TemporaryDirectory() as scratch:
        own = {name: value for name, value in environment.items() if not name.startswith(_LAUNCHERS_VARIABLES)}
        own |= {"NCCL_SUPERVISOR_STATE_DIR": scratch, "NCCL_SUPERVISOR_RUNTIME_DIR": scratch}
        path = Path(scratch, "report.json")
        command = [sys.executable, "-m", "nccl_supervisor", "run", *_FLAGS, f"--report={path}", str(_SCRIPT)]
        trial = await doctor_checks.try_out(command, own, timeout_s)
        if not path.exists():
            return Check(_SUBJECT, Outcome.FAILED, plain(trial.failure))
        return _judge(json.loads(path.read_text()), timeout_s)


def _judge(report: dict[str, Any], timeout_s: float) -> Check:
    blind = " ".join(each["text"] for each in report["unwatched_groups"])
    incident = next((each for each in report["incidents"] if each["action"] != "none"), None)
    if incident is None:
        return Check(
            _SUBJECT, Outcome.FAILED, f"rank 1 was late, and no verdict came in {timeout_s:g} s. {blind}".strip()
        )
    said = f"{incident['kind']}: {incident['summary']}"
    if (incident["kind"], incident["ranks"]) == ("hang", [1]):
        return Check(
            _SUBJECT, Outcome.WARNING if blind else Outcome.OK, f"a late rank is named ({said}). {blind}".strip()
        )
    if _GPU_IS_EXCLUSIVE in said:
        return Check(_SUBJECT, Outcome.SKIPPED, "it takes two ranks, and the only GPU admits one process at a time")
    return Check(_SUBJECT, Outcome.FAILED, f"rank 1 was late, and the verdict was {said}. {blind}".strip())
