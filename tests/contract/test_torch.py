"""When a new torch changes something private that we use, this fails with its name."""

import ast
import importlib.metadata
import json
import re
import runpy
from pathlib import Path

import pytest

from support.sandbox import BACKENDS, REPOSITORY

SCRIPT = Path(__file__).with_name("contract.py")
USERS = [
    REPOSITORY / "agent/helpers/store.py",
    REPOSITORY / "ncclext/standby/gpu.py",
    *(REPOSITORY / "ncclext/keep").glob("*.py"),
    *(file for file in (REPOSITORY / "ncclext/backends").glob("*.py") if file.name != "entries.py"),
]
READERS = [
    *(file for file in USERS if file.parent.name != "keep"),
    REPOSITORY / "ncclext/backends/entries.py",
    REPOSITORY / "ncclext/observe/groups.py",
    *(REPOSITORY / "ncclext/checks").glob("*.py"),
]
OUR_OWN_KEYS = {"site", "issued_by", "root", "operator", "sends", "expects"}
PYTHONS_OWN_NAMES = {"_replace", "_getframe"}  # Of a NamedTuple, and of `sys`.


def broken(sandbox, backend, *removed):
    job = sandbox.run("--nproc-per-node=2", SCRIPT, backend, *removed)
    return json.loads(next(line for line in job.stdout.splitlines() if line.startswith("{")))


@pytest.mark.parametrize("backend", BACKENDS)
def test_torch_keeps_the_contract(sandbox, backend):
    changes = [f"{name}: {why}" for name, why in broken(sandbox, backend).items()]

    assert not changes, "\n".join([f"torch {importlib.metadata.version('torch')} has changed:", *changes])


def test_a_change_is_named(sandbox):
    assert list(broken(sandbox, "gloo", "_ProcessGroupWrapper")) == ["_ProcessGroupWrapper.wrapped_pg"]


def private_names(file):
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Attribute) and ast.unparse(node.value) != "self":
            yield node.attr
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            yield node.value


def entry_keys(file):
    return re.findall(
        r'\b(?:entry|last|part|closing|first|unit\[-?\d\]|own\[-?\d\])(?:\[|\.get\()"(\w+)"', file.read_text()
    )


def test_the_contract_lists_all_that_the_code_uses():
    listed = set(re.findall(r"\w+", " ".join(runpy.run_path(SCRIPT)["CONTRACT"])))
    private = {name for file in USERS for name in private_names(file) if re.fullmatch(r"_(C|[A-Za-z]\w+)", name)}
    keys = {key for file in READERS for key in entry_keys(file)} - OUR_OWN_KEYS

    assert {"_abort_process_group", "_dump_fr_trace_json", "collective_seq_id"} <= private | keys
    assert (private | keys) - listed - PYTHONS_OWN_NAMES == set()
