"""Memory limits and out-of-memory kills, from made-up cgroups of both versions."""

import os
import types

import pytest

from nccl_supervisor.agent.probes import oom
from nccl_supervisor.ncclext.shared import cgroups, memory

V1 = "4:memory", "memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file", "memory.oom_control"
V2 = "0:", "", "memory.max", "memory.current", "inactive_file", "memory.events"


@pytest.fixture(params=[V1, V2], ids=["v1", "v2"])
def mount(request, tmp_path, monkeypatch):
    """This process is in /pod/container."""
    hierarchy, folder, limit, use, cache, events = request.param
    (tmp_path / "membership").write_text(f"{hierarchy}:/pod/container\n3:cpu:/elsewhere\n")
    monkeypatch.setattr(cgroups, "_MOUNT", tmp_path)
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "membership")

    def write(level, files):
        (tmp_path / folder / level).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / level / name).write_text(text)

    return types.SimpleNamespace(
        limit=lambda level, text: write(level, {limit: text, use: "900\n", "memory.stat": f"anon 5\n{cache} 300\n"}),
        kills=lambda level, count: write(level, {events: f"under_oom 9\noom_kill {count}\n"}),
    )


def test_the_limit_of_a_cgroup_above_ours_counts(mount):
    mount.limit("pod/container", "max\n")
    mount.limit("pod", "1000\n")
    mount.limit("", str(2**63 - 4096))

    assert list(memory.limits())[1:] == [(400, 1000)]


@pytest.mark.parametrize("level", ["pod/container", ""], ids=["at_its_path", "at_the_root"])
def test_only_a_fresh_kill_in_the_cgroup_is_evidence(mount, level):
    mount.kills(level, 3)
    detector = oom.OomDetector()
    assert detector.evidence(os.getpid()) == ""

    mount.kills(level, 4)
    assert "cgroup" in detector.evidence(os.getpid())
    for _ in range(10):
        detector.tick()
    assert detector.evidence(os.getpid()) == ""


def test_a_kill_in_a_cgroup_that_others_share_is_no_evidence(mount):
    mount.kills("pod", 3)
    detector = oom.OomDetector()
    mount.kills("pod", 4)

    assert detector.evidence(os.getpid()) == ""


def test_without_cgroups_only_the_machine_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "_MEMBERSHIP", tmp_path / "missing")

    assert (len(list(memory.limits())), oom.OomDetector().evidence(os.getpid())) == (1, "")
