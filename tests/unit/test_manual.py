"""The help and the reference are in step with the commands."""

import runpy
import subprocess
import sys

import pytest
from click.testing import CliRunner

from nccl_supervisor.supervisor.cli.main import supervisor
from support.sandbox import REPOSITORY


def test_the_reference_is_what_the_commands_say():
    script = runpy.run_path(str(REPOSITORY / "scripts" / "flag_reference.py"))
    page = script["PAGE"].read_text()
    assert page == script["updated"](page), "docs/cli.md is out of step with the commands. Run `make docs`."
    flags = {flag for command in supervisor.commands.values() for each in command.params for flag in each.opts}
    assert [flag for flag in flags if flag.startswith("--") and flag not in page] == []


@pytest.mark.parametrize("name", supervisor.commands)
def test_every_help_has_an_example(name):
    shown = CliRunner().invoke(supervisor, [name, "--help"]).output
    assert f"supervisor {name}" in shown.partition("Example")[2]


def test_start_up_imports_nothing_heavy():
    code = "import sys, nccl_supervisor.supervisor.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"torch", "grpc", "rich", "aiohttp", "prometheus_client"}.isdisjoint(loaded)
