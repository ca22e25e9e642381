"""`supervisor serve`, the operator's commands, and a supervisor that dies."""

import shutil
import signal

import pytest

from support.nodes import TRAINING, finish_with_the_right_weights, verdicts, wait_until_training

pytestmark = pytest.mark.long

SLEEPER = ["--no-python", "sh", "-c", "echo up $TORCHELASTIC_RESTART_COUNT; exec sleep 3600"]


@pytest.mark.parametrize("keeps_state", [True, False], ids=["with_state", "without_state"])
def test_the_supervisor_can_die(sandbox, keeps_state):
    daemon = sandbox.serve("--state-dir=daemon")
    remote = f"--supervisor={daemon.address}"
    nodes = [sandbox.start(remote, "--job=llama", "--nnodes=2", "--max-restarts=2", *TRAINING) for _ in range(2)]
    wait_until_training(nodes)
    (sandbox.folder / "kill-0").touch()
    wait_until_training(nodes, 1)
    for node in nodes:  # What a node has not heard by the time the supervisor dies is lost without a state folder.
        node.wait_for(lambda node=node: any(each["recovery_s"] for each in node.acted_on), "the report")
    [before] = sandbox.json("status", remote)

    def replace_the_supervisor(old, meanwhile):
        old.process.kill()
        old.process.wait()
        if not keeps_state:
            shutil.rmtree(sandbox.folder / "daemon")
        meanwhile()
        return sandbox.serve("--state-dir=daemon", port=old.port)

    daemon = replace_the_supervisor(
        daemon, lambda: nodes[0].wait_for(lambda: "training goes on" in nodes[0].stderr, "word")
    )
    [after] = daemon.wait_for(lambda: [j for j in sandbox.json("status", remote) if j["state"] == "running"], "the job")
    assert [rank["pid"] for rank in after["ranks"]] == [rank["pid"] for rank in before["ranks"]]
    assert (after["id"], after["attempt"], after["incidents"][0]) == (before["id"], 1, before["incidents"][0])
    assert after["attempts"] == before["attempts"]

    def fault():
        (sandbox.folder / "kill-1").touch()
        nodes[0].wait_for(lambda: not (sandbox.folder / "kill-1").exists(), "the fault")

    replace_the_supervisor(daemon, fault)
    wait_until_training(nodes, 2)
    finish_with_the_right_weights(sandbox, nodes)
    assert verdicts(nodes[1]) == [("crash", [0]), ("crash", [1])]
    assert sandbox.json("incidents", "llama", remote) == [nodes[0].report]


def test_alone_an_agent_ends_a_wait_that_is_past_the_busy_timeout(sandbox):
    daemon = sandbox.serve()
    flags = [f"--supervisor={daemon.address}", "--nproc-per-node=2", "--busy-timeout=3", "--max-restarts=1"]
    node = sandbox.start(*flags, *TRAINING)
    wait_until_training([node])
    daemon.process.kill()
    (sandbox.folder / "stick-1").touch()
    node.wait_for(lambda: "rank 0 had waited past the busy timeout (3 s)" in node.stderr, "the agent to act")

    sandbox.serve(port=daemon.port)
    node.wait_for_output("training as", 4)
    finish_with_the_right_weights(sandbox, [node])
    assert "while no supervisor answered" in node.acted_on[0]["summary"]


def test_the_operator_restarts_holds_and_stops_one_job_of_several(sandbox):
    daemon = sandbox.serve()
    remote = f"--supervisor={daemon.address}"
    first, second = (sandbox.start(remote, f"--job={name}", *SLEEPER) for name in ("first", "second"))
    for job in (first, second):
        job.wait_for_output("up")
    assert "Give the name or id of one" in sandbox.command("stop", remote).stderr
    assert sandbox.command("stop", "third", remote).returncode == 2

    assert sandbox.command("restart", "first", remote).returncode == 0
    first.wait_for_output("up 0", 2)
    sandbox.command("hold", "second", "--for=1h")
    assert [job["job"] for job in sandbox.json("status") if job["held_s"] > 3000] == ["second"]
    sandbox.command("hold", "second", "--release")
    assert "on hold" not in sandbox.command("status").stdout
    sandbox.command("stop", "first")
    assert "was stopped by an operator" in first.finish(143).stderr

    again = sandbox.run(remote, "--job=first", "--no-python", "true")
    assert (again.report["attempt"], again.report["id"] != first.report["id"]) == (0, True)
    assert (second.process.poll(), second.stdout) == (None, "up 0\n")
    assert "job first: attempt 1 stopped" in daemon.stderr


def test_the_operators_commands_reach_an_embedded_supervisor(sandbox):
    job = sandbox.start(*SLEEPER)
    job.wait_for_output("up")
    sandbox.command("restart")
    job.wait_for_output("up", 2)
    sandbox.command("stop")

    assert job.finish(143).report["attempt"] == 1


def test_a_history_that_cannot_be_written_is_reported_and_stops_no_job(sandbox):
    (sandbox.folder / "daemon").mkdir()
    in_the_way = sandbox.script("not a folder", "daemon/history")
    daemon = sandbox.serve("--state-dir=daemon")

    sandbox.run(f"--supervisor={daemon.address}", "--no-python", "true")
    daemon.wait_for(lambda: "cannot write the history" in daemon.stderr, "the warning")
    assert in_the_way.read_text() == "not a folder"


def test_a_second_daemon_cannot_take_the_port(sandbox):
    result = sandbox.command("serve", f"--listen={sandbox.serve().address}")

    assert (result.returncode, result.stderr.count("\n")) == (2, 1), result.stderr
    assert "cannot listen on" in result.stderr


def test_a_fresh_node_that_greets_a_new_daemon_first_does_not_erase_the_jobs_incidents(sandbox):
    daemon = sandbox.serve("--state-dir=daemon")
    remote = f"--supervisor={daemon.address}"
    script = "echo up; [ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec sleep 3600"
    command = [remote, "--job=llama", "--nnodes=2", "--max-restarts=1", "--no-python", "sh", "-c", script]
    no_report = {"NCCL_SUPERVISOR_REPORT": ""}  # An agent with a report would hand the incidents back by itself.
    members = [sandbox.start(*command, env=no_report) for _ in range(2)]
    for member in members:
        member.wait_for_output("up", 2)
    [before] = sandbox.json("incidents", "llama", remote)

    for member in members:
        member.process.send_signal(signal.SIGSTOP)
    daemon.process.terminate()
    daemon.process.wait()
    daemon = sandbox.serve("--state-dir=daemon", port=daemon.port)
    fresh = sandbox.start(*command, env=no_report)
    fresh.wait_for(lambda: "job llama: attempt 0 waiting" in daemon.stderr, "its greeting")
    for member in members:
        member.process.send_signal(signal.SIGCONT)
    daemon.wait_for(lambda: "job llama: attempt 1 running" in daemon.stderr, "the takeover")
    sandbox.command("stop", "llama", remote)
    for node in (*members, fresh):
        node.finish(143)

    [after] = sandbox.json("incidents", "llama", remote)
    [first], [last] = before["incidents"], after["incidents"]
    assert (after["id"], last["summary"], last["evidence"]) == (before["id"], first["summary"], first["evidence"])
    assert first["evidence"]["ranks"]


def test_a_node_that_missed_the_end_hears_it_from_the_next_daemon_and_the_report_stays(sandbox):
    daemon = sandbox.serve("--state-dir=daemon")
    remote = f"--supervisor={daemon.address}"
    away, near = (sandbox.start(remote, "--job=llama", "--nnodes=2", "--node-timeout=1", *SLEEPER) for _ in range(2))
    for node in (away, near):
        node.wait_for_output("up")
    away.process.send_signal(signal.SIGSTOP)
    sandbox.command("stop", "llama", remote)
    ended = near.finish(143).report
    daemon.process.terminate()
    daemon.process.wait()

    sandbox.serve("--state-dir=daemon", port=daemon.port)
    away.process.send_signal(signal.SIGCONT)
    assert [away.finish(143).report] == sandbox.json("incidents", "llama", remote) == [ended]


def test_at_debug_level_the_log_shows_each_event_and_action_of_both_cores(sandbox):
    quiet = sandbox.run("--job=llama", "--no-python", "true")
    log = sandbox.run("--job=llama", "--log-level=DEBUG", "--no-python", "true").stderr

    for line in ("job llama (WAITING -> STARTING): event Heard(", "node:   action StartWorkers(0, ", "action Exit(0)"):
        assert line in log, log
    assert "debug" not in quiet.stderr


def test_a_second_script_does_not_pass_for_a_spare_of_the_first(sandbox):
    flags = [f"--supervisor={sandbox.serve().address}", "--job=llama"]
    first = sandbox.start(*flags, *SLEEPER)
    first.wait_for_output("up")

    second = sandbox.run(*flags, sandbox.script("print('second')"), status=2)
    assert "job llama is already running, with another script or other arguments" in second.stderr
    assert first.process.poll() is None
