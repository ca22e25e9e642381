"""A group that we cannot read is never dropped in silence, and NCCL's RAS service stands in where it can."""

import json
import re
import signal

import pytest

from nccl_supervisor.agent.launched.environment import BOOT_FOLDER
from support.monitored import ENV, HTTP, Site
from support.nodes import verdicts, wait_until_training
from support.ports import reserved_port
from support.sandbox import NEVER, SCRIPTS, TORCH_VERSION, TORCHRUN, python_path

pytestmark = pytest.mark.long

RECORDER_OFF = {"TORCH_FR_BUFFER_SIZE": "0"}
IDLE = ["--hang-timeout=2", f"--busy-timeout={NEVER}"]
METRIC = "ranks_with_unwatched_groups"


def play(sandbox, script, story, backend, *flags, world=2, **options):
    return sandbox.start(f"--nproc-per-node={world}", *flags, SCRIPTS / script, story, backend, **options)


@pytest.mark.parametrize(
    ("story", "cause", "words"),
    [
        ("recorder_off", "recorder_off", "TORCH_FR_BUFFER_SIZE=0 turns the Flight Recorder of gloo off"),
        ("recorder_stays_empty", "recorder_empty", "the Flight Recorder of gloo stays empty"),
        ("unknown_backend", "unknown_backend", 'we cannot read the backend "pigeon"'),
        ("groups_cannot_be_listed", "torch_has_changed", "(ZeroDivisionError: division by zero)"),
        ("own_numbering", "own_numbering", "differs from RANK and WORLD_SIZE"),
    ],
)
def test_it_is_told_once_and_shown_for_as_long_as_it_lasts(sandbox, story, cause, words):
    env = ENV | (RECORDER_OFF if story == "recorder_off" else {})
    job = play(sandbox, "unreadable.py", story, "gloo", HTTP, "--job=llama", env=env)
    site = Site(job)
    site.wait_for_metric("llama", METRIC, 2)

    def reported():
        return [(each["blind_spot"]["cause"], each["ranks"]) for each in job.report["unwatched_groups"]]

    job.wait_for(lambda: reported() == [(cause, [0, 1])], "the report to show it")
    status = sandbox.command("status").stdout
    assert "PARTLY UNWATCHED" in status
    assert words in status

    (sandbox.folder / "destroy").touch()
    site.wait_for_metric("llama", METRIC, 0)
    job.wait_for(lambda: not reported(), "the report to drop it")
    assert "not watching" not in sandbox.command("status").stdout
    (sandbox.folder / "finish").touch()
    [line] = re.findall("supervisor: not watching.*", job.finish().stderr)
    assert words in line
    assert "Crashes and exits are still named" in line


@pytest.mark.parametrize(
    ("script", "story", "env"),
    [("unreadable.py", "idle_beside_an_unknown_backend", {}), ("faults.py", "idle", RECORDER_OFF)],
)
def test_what_is_said_to_be_watched_still_is(sandbox, script, story, env):
    job = play(sandbox, script, story, "gloo", *IDLE, env=env).finish(1)

    assert verdicts(job) == [("hang", [1])], job.log


def test_a_backend_that_keeps_no_count_is_never_taken_for_stuck(sandbox):
    flags = ["--hang-timeout=1", "--busy-timeout=2"]
    job = play(sandbox, "unreadable.py", "always_seen_in_an_unknown_backend", "gloo", *flags).finish()

    assert job.acted_on == []


def test_a_rank_that_is_stopped_after_ras_found_nothing_is_named(sandbox):
    job = play(sandbox, "ras_stand_in.py", "stopped_after_an_answer", "gloo", *IDLE, world=3, env=RECORDER_OFF)

    assert verdicts(job.finish(1)) == [("hang", [1])], job.log
    assert "never reached a collective of NCCL's among ranks 0-2" in job.stderr
    assert "rank 1 is stopped" in job.stderr


def test_each_job_has_a_ras_address_of_its_own_and_a_sidecars_trainer_gets_our_defaults(sandbox):
    script = ["--nproc-per-node=2", SCRIPTS / "unreadable.py", "settings", "gloo"]
    beside_a_sidecar = {"NCCL_SUPERVISOR_SOCKET": "absent.sock", "PYTHONPATH": python_path(BOOT_FOLDER)}
    given = {"NCCL_RAS_ADDR": "localhost:5", "NCCL_SET_THREAD_NAME": "0"}
    jobs = [
        sandbox.start(*script),
        sandbox.spawn(*TORCHRUN, "--standalone", *script, env=beside_a_sidecar),
        sandbox.start(*script, env=given),
    ]

    found = [[json.loads(line) for line in job.finish().stdout.splitlines() if line[0] == "{"] for job in jobs]
    for first, second in found[:2]:
        assert re.fullmatch(r"127\.0\.0\.1:\d+", first["NCCL_RAS_ADDR"])
        assert first["NCCL_RAS_ADDR"] == second["NCCL_RAS_ADDR"]
        assert (first["TORCH_NCCL_ASYNC_ERROR_HANDLING"], first["NCCL_SET_THREAD_NAME"]) == ("3", "1")
    assert found[2][0].items() >= given.items()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("story", "kind", "flags", "words"),
    [
        ("idle", "hang", IDLE, "never reached NCCL's AllReduce #4 among ranks 0-2"),
        ("stopped", "hang", IDLE, "rank 1 is stopped"),
        ("broadcasts_instead", "deadlock", ["--hang-timeout=2", "--busy-timeout=20"], "NCCL's Broadcast #1"),
    ],
)
def test_with_the_recorder_off_ras_names_the_rank(sandbox, story, kind, flags, words):
    job = play(sandbox, "faults.py", story, "nccl", *flags, world=3, env=RECORDER_OFF).finish(1)

    assert verdicts(job) == [(kind, [1])], job.log
    assert words in job.stderr, job.log
    assert job.stderr.count("supervisor: not watching the default group") == 1


@pytest.mark.gpu
@pytest.mark.skipif(TORCH_VERSION < (2, 15), reason="this torch has no nccl-lazy")
def test_ras_names_the_rank_of_a_backend_that_we_do_not_know(sandbox):
    job = play(sandbox, "unreadable.py", "idle_in_lazy_nccl", "nccl", *IDLE).finish(1)

    assert verdicts(job) == [("hang", [1])], job.log
    assert 'we cannot read the backend "nccl-lazy"' in job.stderr


@pytest.mark.gpu
@pytest.mark.parametrize("story", ["tokenises_in_a_pool", "subgroup_works_on", "finish_apart_before_destroy"])
def test_ras_stops_no_healthy_job(sandbox, story):
    job = play(sandbox, "healthy.py", story, "nccl", "--hang-timeout=2", world=3, env=RECORDER_OFF).finish()

    assert job.acted_on == [], job.log


@pytest.mark.gpu
def test_a_network_incident_has_the_word_of_ras(sandbox):
    job = play(sandbox, "faults.py", "cut_link", "nccl", *IDLE).finish(1)

    assert verdicts(job) == [("network", [])], job.log
    assert re.search("RAS service on .* gets (an|no) answer from", job.acted_on[0]["details"][-1]), job.log


@pytest.mark.gpu
def test_a_node_incident_names_the_ranks_that_ras_does_not_hear(sandbox):
    flags = [
        "--nnodes=2",
        f"--master-port={reserved_port()}",
        "--node-timeout=8",
        SCRIPTS / "resumable.py",
        "-",
        "nccl",
    ]
    nodes = [sandbox.start("--node-rank=0", *flags)]
    # Whichever launcher starts first hosts the supervisor, and that one must not be frozen.
    nodes[0].wait_for(lambda: "hosts the supervisor" in nodes[0].stderr, "the host")
    nodes.append(sandbox.start("--node-rank=1", *flags))
    wait_until_training(nodes)
    for process in nodes[1].processes():
        process.send_signal(signal.SIGSTOP)

    nodes[0].wait_for(lambda: nodes[0].acted_on, "the incident")
    assert verdicts(nodes[0]) == [("node", [1])], nodes[0].log
    assert re.search("RAS service on .* gets no answer from rank 1", nodes[0].acted_on[0]["details"][-1]), nodes[0].log
    assert nodes[0].acted_on[0]["evidence"]["ras"]["unresponsive"] == [1]
