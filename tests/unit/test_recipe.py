"""What a rank tells its standby to import. Each case is a process of its own, since the recorder stays for good."""

import json
import subprocess
import sys

import pytest

RECORD = """
import json, sys, types
from nccl_supervisor.ncclext.standby.recipe import RecipeRecorder
recorder = RecipeRecorder(["package.model"])
{before}
sys.path.insert(0, "elsewhere")
import package.model
print(json.dumps(recorder.news() or recorder.news()))
"""
GROUP = "types.SimpleNamespace(_world=types.SimpleNamespace(default_pg=1))"


def recipe(folder, before=""):
    (folder / "elsewhere/package").mkdir(parents=True)
    (folder / "elsewhere/package/__init__.py").write_text("import os; os.environ['SET_BY_PACKAGE'] = '1'")
    (folder / "elsewhere/package/model.py").touch()
    return json.loads(subprocess.check_output([sys.executable, "-c", RECORD.format(before=before)], cwd=folder))


def test_each_module_has_its_own_state_and_its_file_is_watched(tmp_path):
    found = recipe(tmp_path)

    steps = [(step["modules"], step["environment"]) for step in found["steps"]]
    assert steps == [(["package"], {}), (["package.model"], {"SET_BY_PACKAGE": "1"})]
    assert str(tmp_path / "elsewhere/package/model.py") in found["sources"]


@pytest.mark.parametrize(
    "before", ["import logging; logging.basicConfig()", f"sys.modules['torch.distributed.distributed_c10d'] = {GROUP}"]
)
def test_a_package_that_could_see_more_than_a_standby_has_is_left_out(tmp_path, before):
    assert recipe(tmp_path, before) is None
