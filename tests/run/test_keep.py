"""keep() with real workers: a job that is broken ends with the same bits as one that never was."""

import pytest

from support.keeping import IDLE, assert_resumed_with_the_same_bits, break_once_kept, first_steps
from support.ports import reserved_port
from support.sandbox import BACKENDS, SCRIPTS, TORCHRUN

KEEPING, TRAINERS = SCRIPTS / "keeping.py", SCRIPTS / "keeping_trainers.py"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("story", "ranks", "faults"),
    [
        ("everything", 1, ["kill-0", "kill-0"]),
        ("ddp", 2, ["stick-1"]),
        slow("fsdp", 2, ["kill-0"]),
        slow("hsdp", 4, ["kill-3"]),
        slow("tensor_parallel", 2, ["kill-1"]),
        slow("compiled", 2, ["kill-1"]),
    ],
)
def test_a_broken_job_ends_with_the_same_bits(sandbox, backend, story, ranks, faults):
    job = sandbox.start(f"--nproc-per-node={ranks}", "--max-restarts=2", *IDLE, KEEPING, story, backend)
    known = break_once_kept(sandbox, job, faults)

    assert_resumed_with_the_same_bits(job.finish(), known, ranks)
    assert first_steps(job) == first_steps(job, ranks - 1)
    assert f"attempt 1 resumed at step {first_steps(job)[1]:,} from memory" in job.stderr


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    "story", ["hugging_face", "lightning", "lightning_with_wrapped_sampler", "lightning_with_stateful_loader"]
)
def test_so_does_a_trainer(sandbox, backend, story):
    env = {"HF_HUB_OFFLINE": "1"} | ({"CUDA_VISIBLE_DEVICES": ""} if backend == "gloo" else {})
    job = sandbox.start("--nproc-per-node=2", "--max-restarts=1", *IDLE, TRAINERS, story, backend, env=env)
    known = break_once_kept(sandbox, job, ["kill-1"], past=25)

    assert_resumed_with_the_same_bits(job.finish(), known, 2)
    assert first_steps(job) == [0, int(job.acted_on[0]["resumption"]["step"])]
    assert "missing keys" not in job.stderr


@pytest.mark.long
@pytest.mark.parametrize("backend", BACKENDS)
def test_so_do_two_nodes_beside_torchrun(sandbox, backend):
    meeting = ["--nnodes=2", "--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{reserved_port()}", "--rdzv-id=llama"]
    torchrun = [*TORCHRUN, *meeting, "--local-addr=127.0.0.1", "--max-restarts=1"]
    ours = [*IDLE[:2], f"--supervisor=127.0.0.1:{reserved_port()}"]
    nodes = [sandbox.agent(*ours, "--", *torchrun, KEEPING, "ddp", backend) for _ in range(2)]
    known = break_once_kept(sandbox, nodes[0], ["kill-1"])

    for node in nodes:
        assert_resumed_with_the_same_bits(node.finish(), known, 1)


def test_under_torchrun_it_only_counts(sandbox):
    (sandbox.folder / "finish").touch()
    job = sandbox.spawn(*TORCHRUN, "--standalone", KEEPING, "everything", "gloo").finish()

    assert job.stdout == "rank 0 begins at step 0, restored: False\nrank 0 has the same bits: True\n"
