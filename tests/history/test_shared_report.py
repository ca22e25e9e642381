"""`--report` in a folder that the nodes share, as under Slurm."""

import json
from pathlib import Path

from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.cli.launch.report_file import ReportFile


def test_nodes_with_the_same_pid_do_not_take_each_others_draft(tmp_path, monkeypatch):
    path, replace = tmp_path / "report.json", Path.replace

    def after_another_node(draft, target):
        monkeypatch.setattr(Path, "replace", replace)
        ReportFile.checked(str(path)).write(Report(job="theirs"))
        return replace(draft, target)

    monkeypatch.setattr(Path, "replace", after_another_node)
    ReportFile.checked(str(path)).write(Report(job="ours"))

    assert json.loads(path.read_text())["job"] == "ours"
