"""`supervisor export`, and the script that it writes."""

import os
import subprocess
import sys

import pytest
from click.testing import CliRunner

from nccl_supervisor.supervisor.cli.main import supervisor


def export(folder):
    return CliRunner().invoke(supervisor, ["export", str(folder)])


def wrapped(folder, *command, **env):
    return subprocess.run(["./with-ncclext", *command], cwd=folder, env=env, capture_output=True, text=True)


def test_a_python_loads_the_exported_files_wherever_they_are_mounted(tmp_path):
    assert export(tmp_path / "new/volume").exit_code == 0
    mount = (tmp_path / "new/volume").rename(tmp_path / "a mount")

    show = "import sys; print(sys.modules['nccl_supervisor.ncclext.start'].__file__, sys.argv[1]); sys.exit(7)"
    worker = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "NCCL_SUPERVISOR_SOCKET": str(tmp_path / "none.sock")}
    result = wrapped(mount, sys.executable, "-c", show, "two  words", **worker)

    assert result.stdout == f"{mount}/nccl_supervisor/ncclext/start.py two  words\n", result.stderr
    assert result.returncode == 7
    assert not any(path.is_symlink() for path in mount.rglob("*"))


@pytest.mark.parametrize(("env", "rest"), [({}, ""), ({"PYTHONPATH": ""}, ""), ({"PYTHONPATH": "/a:/b c"}, ":/a:/b c")])
def test_the_images_own_path_is_kept(tmp_path, env, rest):
    export(tmp_path)
    result = wrapped(tmp_path, "/bin/sh", "-c", 'echo "$PYTHONPATH"', **env)
    assert result.stdout == f"{tmp_path}/nccl_supervisor/ncclext/boot{rest}\n"


def test_the_script_needs_a_command(tmp_path):
    export(tmp_path)
    result = wrapped(tmp_path)
    assert (result.returncode, result.stderr) == (2, "usage: ./with-ncclext COMMAND [ARGS]\n")


def test_a_second_export_replaces_the_first_and_nothing_else(tmp_path):
    (tmp_path / "agent.sock").touch()
    export(tmp_path)
    first = set(tmp_path.rglob("*"))
    (tmp_path / "nccl_supervisor/ncclext/from_an_older_release.py").touch()

    assert export(tmp_path).exit_code == 0
    assert set(tmp_path.rglob("*")) == first
    assert sorted(path.name for path in tmp_path.iterdir()) == ["agent.sock", "nccl_supervisor", "with-ncclext"]


def test_another_user_can_read_it(tmp_path):
    before = os.umask(0o077)
    try:
        export(tmp_path)
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.rglob("*")} == {0o644, 0o755}


def test_an_installed_package_is_not_replaced(tmp_path):
    (tmp_path / "nccl_supervisor/agent").mkdir(parents=True)
    result = export(tmp_path)
    assert result.exit_code == 2
    assert "is not an export" in result.output
    assert (tmp_path / "nccl_supervisor/agent").exists()


@pytest.mark.parametrize(("name", "reason"), [("file/x", "Not a directory. Give a writable folder"), ("a:b", "colon")])
def test_a_folder_that_will_not_do_is_named(tmp_path, name, reason):
    (tmp_path / "file").touch()
    result = export(tmp_path / name)
    assert result.exit_code == 2
    assert f"cannot export to {tmp_path / name}: " in result.output
    assert reason in result.output
