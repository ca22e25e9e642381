"""The files of a --keep-dir. released/keep-dir-1 is what two FSDP ranks wrote in format 1, with their whole state."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy
import pytest
import safetensors
import torch

from nccl_supervisor import load_kept
from nccl_supervisor.agent.keeping.folder import Folder, FolderError
from nccl_supervisor.ncclext.shared.keep_dir import StepFolder, step_folders
from support.sandbox import SCRIPTS

SAMPLE = Path(__file__).parent / "released/keep-dir-1"
STEP = 18
PART = {"kind": "WEIGHTS", "name": "model", "size": 3, "digest": "a" * 32}


@pytest.fixture
def kept(tmp_path):
    return shutil.copytree(SAMPLE, tmp_path, dirs_exist_ok=True) / "kept"


def test_format_1_is_loaded_whole(kept):
    loaded, saved = load_kept(str(kept)), torch.load(SAMPLE / f"state-{STEP}.pt")
    torch.testing.assert_close(dict(loaded["model"]), saved["model"], rtol=0, atol=0)
    torch.testing.assert_close(loaded["optimizer"]["state"], saved["optimizer"], rtol=0, atol=0)
    assert (loaded.step, loaded["numbers"]) == (STEP, {"seen": saved["seen"], "own": "trained on 0"})
    assert load_kept(kept, rank=1)["numbers"]["own"] == "trained on 1"
    with pytest.raises(ValueError, match="ranks 0 to 1, so there is no rank 2"):
        load_kept(kept, rank=2)


def test_a_job_resumes_from_format_1(sandbox, kept):
    sandbox.script("", "finish")
    flags = ["--job=sample", f"--keep-dir={kept}", "--nproc-per-node=2"]
    job = sandbox.run(*flags, SCRIPTS / "keeping_resized.py", "fsdp", "gloo")  # It compares what it has restored.
    assert "rank 1 of 2 restored: True, resized: False, trained on 1, fresh noise: False" in job.stdout, job.log


def test_the_safetensors_library_reads_every_file(kept):
    weight = torch.zeros(7, 8)
    for path in kept.glob("*/*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
            if (shard := tensors.get("model.0.weight")) is not None:
                weight.narrow(0, json.loads(file.metadata()["model.0.weight"])["start"][0], len(shard)).copy_(shard)
    assert weight.equal(load_kept(kept)["model"]["0.weight"])


@pytest.mark.parametrize(
    ("pattern", "damage", "complaint"),
    [
        ("model-*", lambda data: data[:-1], "bytes, and should have"),
        ("model-*", lambda data: data[:-1] + bytes([data[-1] ^ 1]), "does not match its checksum"),
        ("private-*", lambda data: data[::-1], "does not match its checksum"),
        ("optimizer-*", None, "No such file"),
        ("manifest.json", lambda data: data[:100], "manifest.json cannot be read"),
        ("manifest.json", lambda data: data.replace(b'"format": 1', b'"format": 2'), "it has format 2"),
    ],
)
def test_a_damaged_step_is_named_and_passed_over(kept, pattern, damage, complaint):
    [good] = step_folders(kept)
    for path in shutil.copytree(good.path, StepFolder.within(kept, good.id + 1, STEP).path).glob(pattern):
        path.write_bytes(damage(path.read_bytes())) if damage else path.unlink()
    with pytest.warns(UserWarning, match=f"falls back on step {STEP}, since .*{complaint}"):
        assert load_kept(kept).step == STEP
    shutil.rmtree(good.path)
    with pytest.raises(ValueError, match=complaint):
        load_kept(kept)


def test_a_step_without_its_manifest_does_not_count(kept):
    next(kept.glob("*/manifest.json")).unlink()
    assert Folder(kept, "sample").resumable(0, "") == ([], "")
    with pytest.raises(FileNotFoundError, match="holds no complete step"):
        load_kept(kept)


def write(folder, step_id, step, launch="first", launched_at=1.0, parent=0):
    folder.begin(written := StepFolder.within(folder.path, step_id, step), launch, launched_at)
    written.file_of(PART).write_bytes(b"abc")
    folder.commit(written, [[PART]], parent)


def test_two_steps_stay_with_any_that_is_further_along_and_all_other_files(tmp_path):
    folder = Folder(tmp_path, "llama")
    (tmp_path / "step-5.pt").touch()
    (tmp_path / "step-950-2").mkdir()
    for step_id, step in [(1, 900), (3, 10), (4, 20), (5, 30)]:
        write(folder, step_id, step)
    names = sorted(path.name for path in tmp_path.iterdir())
    assert names == ["owner.json", "step-20-4", "step-30-5", "step-5.pt", "step-900-1"]


def resumable(folder):
    return [step.step for step in folder.resumable(0, "")[0]]


def test_a_launch_that_began_again_does_not_hide_the_furthest_step(tmp_path):
    folder = Folder(tmp_path, "llama")
    for step_id, step, parent in [(1, 800, 0), (2, 900, 1), (3, 10, 0), (4, 20, 3)]:
        write(folder, step_id, step, parent=parent)
    assert resumable(folder) == [900, 20, 10]


def test_but_a_script_that_sets_its_count_back_does(tmp_path):
    folder = Folder(tmp_path, "llama")
    for step_id, step, parent in [(1, 800, 0), (2, 900, 1), (3, 10, 2)]:
        write(folder, step_id, step, parent=parent)
    assert resumable(folder) == [10]


def test_the_step_that_was_resumed_stays_and_not_the_one_that_was_passed_over(tmp_path):
    folder = Folder(tmp_path, "llama")
    for step_id, step, parent in [(1, 22, 0), (2, 41, 1), (3, 51, 1)]:
        write(folder, step_id, step, parent=parent)
    assert resumable(folder) == [51, 22]


def test_a_write_that_was_cut_short_makes_room_before_the_next_begins(tmp_path):
    write(folder := Folder(tmp_path, "llama"), 1, 10)
    for step_id in (2, 3):
        folder.begin(StepFolder.within(tmp_path, step_id, 10 * step_id), "first", 1.0)
    assert [step.step for step in step_folders(tmp_path)] == [30, 10]


def test_a_file_is_not_taken_for_the_folder(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FolderError, match="it is not a folder"):
        resumable(Folder(tmp_path / "file", "llama"))


@pytest.mark.parametrize(
    ("flag", "complaint"),
    [("--keep-dir=", "give a folder's path"), ("--keep-dir=s3://kept", "bucket"), ("--keep-every=5m", "give that too")],
)
def test_a_flag_that_would_do_nothing_is_refused(sandbox, flag, complaint):
    assert complaint in sandbox.run(flag, "--no-python", "true", status=2).stderr


def test_of_two_launches_only_the_later_one_writes(tmp_path):
    write(folder := Folder(tmp_path, "llama"), 1, 10)
    write(folder, 2, 20, "second", 2.0)
    with pytest.raises(FolderError, match="a later launch of this job writes there"):
        write(folder, 3, 30)
    with pytest.raises(FolderError, match="it belongs to job llama, and this is gpt"):
        write(Folder(tmp_path, "gpt"), 4, 40, "third", 3.0)
    assert [step.step for step in step_folders(tmp_path)] == [20, 10]


def test_nodes_that_do_not_share_the_folder_write_no_manifest(tmp_path):
    (folder := Folder(tmp_path, "llama")).begin(step := StepFolder.within(tmp_path, 1, 10), "first", 1.0)
    with pytest.raises(FolderError, match="All must share the folder"):
        folder.commit(step, [[PART]], 0)
    assert not step.is_complete


def test_the_digest_is_as_the_manual_says(kept):
    [manifest] = kept.glob("*/manifest.json")
    for file in json.loads(manifest.read_text())["files"]:
        data = manifest.with_name(file["file"]).read_bytes()
        table = numpy.frombuffer(data + bytes(-len(data) % 65536), "<i8").reshape(-1, 8192)
        assert hashlib.sha256(table.sum(1).tobytes() + table.sum(0).tobytes()).hexdigest()[:32] == file["digest"]
