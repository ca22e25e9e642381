"""Each recipe resumes after a kill and after a hang, and ends with the weights of a run without faults."""

import re

import pytest
import torch

from support.sandbox import NEVER, REPOSITORY, SCRIPTS

pytestmark = pytest.mark.long

FLAGS = ["--nproc-per-node=2", "--max-restarts=2", "--hang-timeout=3", f"--busy-timeout={NEVER}"]
RECIPES = {"with_lightning.py": "runs/{}", "with_hydra.py": "name={}", "with_dcp.py": "runs/{}"}


@pytest.mark.parametrize(("recipe", "argument"), RECIPES.items(), ids=RECIPES)
def test_a_recipe_resumes(sandbox, recipe, argument):
    def run(name, fault_step):
        script = [SCRIPTS / "inject.py", fault_step, REPOSITORY / "examples" / "recipes" / recipe]
        return sandbox.run(*FLAGS, *script, argument.format(name), env={"CUDA_VISIBLE_DEVICES": ""})

    runs = sandbox.folder / "runs"
    (runs / "recovered" / "step-25").mkdir(parents=True)  # As a save leaves it that was cut short.
    (runs / "recovered" / "step-25" / "__0_0.distcp").write_text("half")
    run("reference", fault_step=0)
    job = run("recovered", fault_step=13)

    assert [(each["kind"], each["ranks"]) for each in job.acted_on] == [("crash", [1]), ("hang", [1])]
    first, second, third = map(int, re.findall(r"starting after step (\d+)", job.stdout))
    assert 0 == first < second < third
    expected, found = (torch.load(runs / name / "weights.pt") for name in ("reference", "recovered"))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
