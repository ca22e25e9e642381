"""Helpers for jobs whose scripts call keep()."""

import json
import re

from support.sandbox import NEVER

IDLE = ["--hang-timeout=3", f"--busy-timeout={NEVER}", "--max-backoff=0"]


def live_report(sandbox):
    """Empty until the supervisor answers."""
    result = sandbox.command("status", "--json")
    return next(iter(json.loads(result.stdout)["jobs"]), {}) if result.stdout else {}


def wait_until_kept(sandbox, job, attempt=0, past=0):
    """Returns what the report says of keeping, once this attempt has kept a step beyond `past`."""

    def kept():
        report = live_report(sandbox)
        keeping = report.get("keeping") or {}
        return report.get("attempt") == attempt and int(keeping.get("kept_step") or 0) > past and keeping

    return job.wait_for(kept, f"attempt {attempt} to keep a step past {past}")


def break_once_kept(sandbox, job, faults, past=10):
    """Each fault comes once its attempt has kept new work. Returns the steps that were known to be kept."""
    known = []
    for attempt, fault in enumerate([*faults, "finish"]):
        if 0 < attempt < len(faults):  # Kept state is not trusted after two like faults with no progress between.
            past = max(past, _step_reached_before(sandbox, job, attempt))
        keeping = wait_until_kept(sandbox, job, attempt, past)
        known.append(int(keeping["kept_step"]))
        past = int(keeping["step"]) + 5
        (sandbox.folder / fault).touch()
    return known[:-1]


def _step_reached_before(sandbox, job, attempt):
    def resumption():
        report = live_report(sandbox)
        return report.get("attempt") == attempt and (report.get("keeping") or {}).get("resumption")

    resumed = job.wait_for(resumption, f"attempt {attempt} to resume")
    return int(resumed["step"]) + int(resumed["lost_steps"])


def first_steps(job, rank=0):
    return [int(step) for step in re.findall(rf"rank {rank} begins at step (\d+)", job.stdout)]


def assert_resumed_with_the_same_bits(job, known, ranks):
    assert job.stdout.count("has the same bits: True") == ranks, job.log
    resumptions = [incident["resumption"] for incident in job.acted_on]
    assert [each["from_memory"] for each in resumptions] == [True] * len(known), job.log
    assert all(int(each["step"]) >= step for each, step in zip(resumptions, known, strict=True)), job.log
    assert "not keeping" not in job.stderr, job.log
