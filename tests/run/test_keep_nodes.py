"""Kept state across nodes, with real workers. On Gloo each node has a network namespace of its own."""

import contextlib
import shutil
import signal
import subprocess

import psutil
import pytest

from support.keeping_job import KeepingJob
from support.sandbox import BACKENDS, SCRIPTS, python_path

pytestmark = pytest.mark.long

KEEPING, RESIZED, COUNTING = (SCRIPTS / f"{name}.py" for name in ("keeping", "keeping_resized", "counting"))
FAKE_GPUS = {"PYTHONPATH": python_path(SCRIPTS / "fake_nvml"), "CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.fixture
def make_job(request, sandbox):
    def make(script, story, *flags, backend="gloo", **options):
        network = request.getfixturevalue("network") if backend == "gloo" else None
        return KeepingJob(sandbox, network, *flags, script=[script, story, backend], **options)

    return make


def make_certificate(folder):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make a certificate")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=head -addext subjectAltName=IP:10.77.0.1"
    files = ["-keyout", "head.key", "-out", "head.pem"]
    subprocess.run([*command.split(), *files], cwd=folder, check=True, capture_output=True)
    return ["--tls-cert=head.pem", "--tls-key=head.key"]


def test_shards_are_handed_over_by_a_node_that_is_drained_stopped_or_unfit(sandbox, make_job):
    job = make_job(KEEPING, "fsdp", client_flags=["--tls-ca=head.pem"])
    job.start(0, *make_certificate(sandbox.folder), env=FAKE_GPUS)
    job.start(1)
    job.wait_until_kept(0)
    assert "has no spare for the ranks of host1" in job.command("drain", "host1").stderr
    job.start_spare(2)
    assert "has no node named host9. It has host0, host1, host2" in job.command("drain", "host9").stderr

    assert job.command("drain", "host1").stdout.startswith("Draining host1")
    job.nodes[1].finish(0)
    assert job.resumed(1)[1] == " from memory, rank 1 from host1; no step lost"
    assert (job.host.report["restarts"], job.host.acted_on) == (0, [])

    job.start_spare(3)
    known = job.wait_until_kept(1)
    job.nodes[2].process.terminate()
    job.nodes[2].finish(128 + signal.SIGTERM)
    step, how = job.resumed(2)  # After a signal the last snapshot has a deadline, which a busy machine can miss.
    assert step >= known and how.startswith(" from memory, rank 1 from host2;"), job.log

    job.start_spare(4)
    job.wait_until_kept(2)
    sandbox.script("ecc", "gpu-fault")
    (sandbox.folder / "kill-0").touch()
    assert job.resumed(3)[1].startswith(" from memory, rank 0 from host0;")
    job.finish_with_the_same_bits(3, 4)
    assert "stays on to supervise" in job.host.finish(0).stderr


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(("story", "ranks_each"), [("ddp", 1), ("hsdp", 2)])
def test_replicas_stand_in_for_a_dead_node(make_job, backend, story, ranks_each):
    job = make_job(KEEPING, story, f"--nproc-per-node={ranks_each}", backend=backend)
    job.start(0, "--node-rank=0")
    job.start(1)
    known = job.wait_until_kept(0)
    job.start_spare(2)
    job.kill(1)

    step, how = job.resumed(1)
    assert step >= known
    assert how.startswith(f" from memory, {'rank 1' if ranks_each == 1 else 'ranks 2-3'} from replicas;")
    job.finish_with_the_same_bits(0, 2, ranks_each=ranks_each)


@pytest.mark.parametrize("backend", BACKENDS)
def test_shards_come_from_keep_dir_after_a_nodes_death_and_after_a_preemption(sandbox, make_job, backend):
    job = make_job(KEEPING, "fsdp", "--keep-dir=kept", "--keep-every=1", "--job=llama", backend=backend)
    job.start(0, "--node-rank=0")
    job.start(1)
    written = job.wait_until("written_step", 0)
    job.start_spare(2)
    job.kill(1)

    step, how = job.resumed(1)
    assert step >= written
    assert how.startswith(" from --keep-dir, since no other node had rank 1's shard of model;")

    known = job.wait_until_kept(1)
    for process in job.nodes[0].processes() + job.nodes[2].processes():  # As Slurm does.
        with contextlib.suppress(psutil.NoSuchProcess):
            process.terminate()
    for number in (0, 2):
        job.nodes[number].finish(128 + signal.SIGTERM)
    job.start(0)
    job.start(3)

    step, how = job.resumed(0)
    assert (how, step >= known > written) == (" from --keep-dir", True)
    job.finish_with_the_same_bits(0, 3)


@pytest.mark.parametrize("backend", BACKENDS)
def test_an_elastic_job_keeps_what_its_ranks_had_in_common(make_job, backend):
    job = make_job(RESIZED, "ddp", "--nnodes=1:3", "--rdzv-conf=last_call_timeout=0", backend=backend)
    job.start(0)
    job.wait_until_kept(0)
    job.start(1)
    assert job.resumed(1)[1] == " on another number of ranks from memory; no step lost"
    job.nodes[1].wait_for_output("rank 1 of 2 restored: True, resized: True, trained on 0, fresh noise: True")

    known = job.wait_until_kept(1)
    job.kill(1)
    assert job.resumed(2)[0] >= known
    job.host.wait_for_output("rank 0 of 1 restored: True, resized: True, fresh on 0, fresh noise: True")
    (job.sandbox.folder / "finish").touch()
    job.host.finish()


@pytest.mark.parametrize("victim", ["giver", "taker"])
def test_a_death_in_the_middle_of_a_hand_over(sandbox, make_job, victim):
    sandbox.script(str(1 << 22), "size-1")
    job = make_job(COUNTING, "-", "--hang-timeout=2")
    job.start(0)
    job.start(1)
    job.wait_until_kept(0)
    job.start_spare(2)
    job.network.throttle(1, "10mbit")
    job.command("drain", "host1")
    job.host.wait_for(lambda: job.network.received_bytes(2) > 6 << 20, "the ranks to wait past their timeout")

    if victim == "giver":
        job.kill(1)
        step, how = job.resumed(1)
        assert step == 3
        assert how.startswith(" not from memory, since on host2, host1 did not give the kept weights: ")
    else:
        job.kill(2)
        job.start(3)
        job.network.throttle(1, "10gbit")
        assert job.resumed(2)[1] == " from memory, rank 1 from host1; no step lost"
        job.nodes[1].finish(0)
    (sandbox.folder / "finish").touch()
    assert "right: False" not in job.host.finish().stdout + job.nodes[2 if victim == "giver" else 3].finish().stdout
