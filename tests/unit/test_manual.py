"""The help and the reference are in step with the commands."""

import re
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


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```$", "", page.read_text())
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)}


def test_every_link_leads_somewhere():
    broken = []
    for page in [REPOSITORY / "README.md", *(REPOSITORY / "docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")

    assert broken == []
