"""`supervisor jobs`, and a history that cannot be read."""

import asyncio
import contextlib
import json
import shutil
import sqlite3
import threading
from pathlib import Path

import pytest

from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.server import jobs
from nccl_supervisor.supervisor.server.storage import history
from nccl_supervisor.supervisor.server.storage.history import History
from nccl_supervisor.supervisor.server.storage.saver import Saver
from support.sandbox import DEADLINE_S

RELEASES = sorted(Path(__file__).parent.glob("release-*"))
FIRST = RELEASES[0] / "history.db"


@pytest.fixture
def state(sandbox):
    folder = Path(sandbox.env["NCCL_SUPERVISOR_STATE_DIR"])
    folder.mkdir()
    return folder


def ended(number, **fields):
    times = {"started_at": 1.8e9 + number, "updated_at": 1.8e9 + number + 7200}
    return Report(**{"id": f"id{number}", "job": f"job{number}", "state": "FAILED", "exit_status": 1} | times | fields)


def test_what_every_release_stored_is_listed_and_can_be_bundled(sandbox, state):
    stored = []
    for release in RELEASES:
        shutil.copytree(release, state, dirs_exist_ok=True)
        stored += map(json.loads, (release / "incidents.jsonl").read_text().splitlines())
    expected = [
        (job["id"], job["job"], job["restarts"], len(job["incidents"]), job["exit_status"], job["lost_s"])
        for job in sorted(stored, key=lambda job: -job["started_at"])
    ]

    keys = ("id", "job", "restarts", "incident_count", "exit_status", "lost_s")
    for flags in ([], [f"--supervisor={sandbox.serve().address}"]):
        assert [tuple(map(job.get, keys)) for job in sandbox.json("jobs", *flags)] == expected
    assert sandbox.json("status", "night.py")[0]["job"].startswith("night-")
    assert "1 incident," in sandbox.command("bundle", "night-5afc").stdout
    assert "2 incidents" in sandbox.command("bundle", "night-8ef0").stdout
    assert "earlier release" in sandbox.command("logs", "night-8ef0").stderr


def test_the_list_has_the_last_jobs_with_their_cost(sandbox, state):
    cost = {"lost_s": 90, "probably_repeated_s": 30, "gpu_hours": 16, "lost_gpu_hours": 0.27}
    for number in range(3):
        History(state).save(ended(number, restarts=2, incidents=[{}] * 3, script="größe", **cost))
    History(state).save(ended(3, job="\x1b[2Jcut", state="RUNNING", exit_status=None))
    lines = [" ".join(line.split()) for line in sandbox.command("jobs", "--last=2").stdout.splitlines()]

    assert lines[1].startswith(r"\x1b[2Jcut id3 - unknown")
    assert lines[2].startswith("job2 id2 größe failed") and lines[2].endswith("2 h 0 2 3 ~2 min 16.0 ~0.27")
    assert lines[-1] == "and 2 earlier jobs: --all lists them"
    assert len(sandbox.json("jobs", "--all")) == 4


def test_the_log_of_an_incident_that_was_only_noted_is_shown_around_its_mark(sandbox, state):
    path = sandbox.script("".join(f"{line:04}\n" for line in range(1000)), "stdout.log")
    incident = {"kind": 99, "ranks": [3], "logs": [{"rank": 3, "path": str(path), "mark": 5 * 500}]}
    History(state).save(ended(0, incidents=[incident]))
    shown = sandbox.command("logs", "job0", "--lines=2").stdout

    assert "attempt 0: unknown" in shown
    assert shown.splitlines()[-5:] == ["0498", "0499", "--- after the incident ---", "0500", "0501"]


def test_a_scripts_file_goes_with_its_job(state, monkeypatch):
    monkeypatch.setattr(history, "MAX_JOBS", 1)
    past = History(state)
    for report in (ended(0, script="old"), ended(1, script="new")):
        past.save(report)

    assert [path.name for path in past.path.glob("*.script")] == ["id1+new.script"]
    assert [(job.script, job.described) for job in past.listing(0)] == [("new", False)]


@pytest.mark.parametrize("column", ["started_at", "report"])
def test_text_in_a_row_costs_one_line(sandbox, state, column):
    with contextlib.closing(sqlite3.connect(shutil.copy(FIRST, state), isolation_level=None)) as database:
        database.execute(f"UPDATE reports SET {column} = 'soon' WHERE name = 'llama'")

    for command in (["jobs"], ["incidents", "llama"], ["status"]):
        [line] = sandbox.command(*command).stderr.splitlines()
        assert line == f"supervisor: cannot read the history in {state / 'history.db'}: a row is damaged"
    assert len(sandbox.json("jobs")) == 3


@pytest.mark.parametrize("fields", [{"updated_at": float("nan")}, {"incidents": [{"at": 1e300}]}], ids=str)
def test_a_time_that_cannot_be_is_damage(state, fields):
    past = History(state)
    past.save(ended(0, **fields))

    assert [job.described for job in past.listing(1)] == [False]
    assert "damaged" in past.troubles()[0]


def test_a_daemon_tells_of_each_outage_once_and_its_callers_every_time(sandbox, state):
    History(state).save(ended(0))
    [path] = (state / "history").iterdir()
    whole, daemon = path.read_bytes(), sandbox.serve()

    for outage in (1, 2):
        path.write_bytes(b"\xff")
        for command in ("incidents", "jobs"):
            result = sandbox.command(command, f"--supervisor={daemon.address}")
            assert result.stderr == f"supervisor: cannot read the history in {path}: the file is damaged\n"
            assert "No job" not in result.stdout
        daemon.wait_for(lambda outage=outage: daemon.stderr.count("is damaged") == outage, "one line")
        path.write_bytes(whole)
        assert sandbox.json("incidents", f"--supervisor={daemon.address}")[0]["id"] == "id0"
    daemon.process.terminate()
    assert "Traceback" not in daemon.finish(143).stderr


def test_a_history_that_is_no_folder_or_does_not_answer_is_told_of(state, monkeypatch):
    (state / "history").touch()
    said, past, disk = [], History(state), threading.Event()

    async def story():
        daemon = jobs.Jobs(past, said.append)
        await daemon.check_history()
        monkeypatch.setattr(jobs, "_HISTORY_FOR_READERS_S", 0.01)
        past.latest = lambda _: disk.wait(DEADLINE_S)
        found = await daemon.past("")
        disk.set()
        return found

    assert asyncio.run(story()) is None
    assert ["Not a directory" in said[0], "does not answer" in said[1]] == [True, True]


def test_each_outage_of_the_writer_gets_a_line():
    def write(report):
        if report.attempt:
            raise OSError("no space")

    saver = Saver(write, (said := []).append)
    for fails in (1, 1, 0, 1, 1):
        saver.save(Report(id="a", attempt=fails))
        saver.flush(DEADLINE_S)

    assert said == ["no space. The job goes on."] * 2
