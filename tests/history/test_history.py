"""The history in a folder that many nodes share, and what earlier releases left there.

Release 0.1.0 (commit d8e71ee) wrote release-0.1.0/history.db, and each other release-COMMIT folder has the history
that its commit wrote. Beside each, incidents.jsonl is what that release's `supervisor incidents ID --json` said of
each job.
"""

import contextlib
import json
import os
import shutil
import sqlite3
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.proto.v1.supervisor_pb2 import StateCopy
from nccl_supervisor.supervisor.server.storage import history
from nccl_supervisor.supervisor.server.storage.history import History, HistoryError
from support.sandbox import DEADLINE_S

RELEASED = Path(__file__).with_name("release-0.1.0")
RELEASED_JOBS = [json.loads(line) for line in (RELEASED / "incidents.jsonl").read_text().splitlines()]

SAVES = """
import pathlib, sys
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.server.storage.history import History
past, name = History(pathlib.Path(sys.argv[1])), sys.argv[2]
for attempt in range(50):
    past.save(Report(id=name, job=name, attempt=attempt, ending="x" * 100_000))
"""
DIES_IN_A_SAVE = """
import os, sqlite3, sys
database = sqlite3.connect(sys.argv[1], isolation_level=None)
database.execute("PRAGMA cache_size = 1")  # So that pages reach the file before the commit.
database.execute("BEGIN")
database.execute("UPDATE reports SET report = zeroblob(100000)")
os._exit(0)
"""


@pytest.fixture
def state(sandbox):
    folder = Path(sandbox.env["NCCL_SUPERVISOR_STATE_DIR"])
    folder.mkdir()
    return folder


@pytest.fixture
def old_file(state):
    return Path(shutil.copy(RELEASED / "history.db", state))


def as_far_as(expected, found):
    """`found`, without the fields that later releases have added."""
    if isinstance(expected, dict):
        return {key: as_far_as(value, found[key]) for key, value in expected.items()}
    if isinstance(expected, list):
        return [as_far_as(*pair) for pair in zip(expected, found, strict=True)]
    return found


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_what_the_release_stored_opens_whole_beside_new_jobs(sandbox, state, old_file):
    assert sandbox.json("incidents", "llama")[0]["id"] == RELEASED_JOBS[1]["id"]
    job = sandbox.run("--job=later", "--no-python", "false", status=1)

    for expected in RELEASED_JOBS:
        assert as_far_as([expected], sandbox.json("incidents", expected["id"])) == [expected]
    assert sandbox.json("incidents", "later") == [job.report]
    assert sorted(History(state).names()) == ["größe 7/b", "later", "llama", "llama"]
    assert old_file.read_bytes() == (RELEASED / "history.db").read_bytes()


def test_files_without_a_job_state_open_whole(sandbox, state):
    released = RELEASED.with_name("release-9b1efff")
    shutil.copytree(released / "history", state / "history")
    jobs = [json.loads(line) for line in (released / "incidents.jsonl").read_text().splitlines()]

    assert as_far_as(jobs, [sandbox.json("incidents", job["job"])[0] for job in jobs]) == jobs
    assert [History(state).latest_with_state(job["id"])[1] for job in jobs] == [None, None]


@pytest.mark.parametrize("commit", ["3d9a976", "16548cd"])
def test_the_files_of_later_releases_open_whole(sandbox, state, commit):
    released = RELEASED.with_name(f"release-{commit}")
    shutil.copytree(released / "history", state / "history")
    jobs = [json.loads(line) for line in (released / "incidents.jsonl").read_text().splitlines()]

    assert len(jobs) == 2
    assert as_far_as(jobs, [sandbox.json("incidents", job["job"])[0] for job in jobs]) == jobs


def test_a_job_state_is_kept_beside_its_report_and_an_earlier_release_reads_past_it(state):
    past, report, copy = History(state), Report(id="a", job="a", attempt=2), StateCopy(term=7, job_state=b"state")
    past.save(report, copy)
    [path] = past.path.iterdir()
    as_a_release_reads_it = Report.FromString(path.read_bytes())
    as_a_release_reads_it.DiscardUnknownFields()

    assert (past.latest_with_state("a"), past.latest("a"), as_a_release_reads_it) == ((report, copy), report, report)


def test_a_daemon_serves_what_the_release_stored(sandbox, old_file):
    found = sandbox.json("incidents", "llama", f"--supervisor={sandbox.serve().address}")
    assert as_far_as(RELEASED_JOBS[1:2], found) == RELEASED_JOBS[1:2]


def test_a_lock_that_is_never_released_stops_nothing(state, old_file):
    with contextlib.closing(sqlite3.connect(old_file, isolation_level=None)) as holder:
        holder.execute("BEGIN EXCLUSIVE")
        History(state).save(Report(id="new", job="later"))
        assert History(state).latest("later").id == "new"
        assert History(state).latest("llama").id == RELEASED_JOBS[1]["id"]


def test_a_save_that_the_release_left_half_done_is_undone_only_in_a_copy(state, old_file):
    subprocess.run([sys.executable, "-c", DIES_IN_A_SAVE, old_file], check=True)
    before = contents(state)
    assert before["history.db"] != (RELEASED / "history.db").read_bytes()

    assert [History(state).latest(job["id"]).job for job in RELEASED_JOBS] == [job["job"] for job in RELEASED_JOBS]
    assert contents(state) == before


@pytest.mark.parametrize(("old_ended", "new_ended", "wins"), [(0, 0, "new"), (0, 1, "new"), (1, 0, "old")])
def test_of_a_job_that_both_releases_saved_the_later_state_counts(state, old_file, old_ended, new_ended, wins):
    def report(ending, ended):
        return Report(id="both", job="both", started_at=1, ending=ending, exit_status=0 if ended else None)

    with contextlib.closing(sqlite3.connect(old_file, isolation_level=None)) as database:
        row = report("old", old_ended).SerializeToString()
        database.execute("INSERT INTO reports VALUES ('both', 'both', 1, 99, ?)", [row])
    History(state).save(report("new", new_ended))

    assert History(state).latest("both").ending == wins


def test_the_newest_of_a_name_may_be_in_either_place(state, old_file):
    past, old = History(state), RELEASED_JOBS[1]
    past.save(Report(id="earlier", job="llama", started_at=old["started_at"] - 1))
    assert past.latest("llama").id == old["id"]
    past.save(Report(id="later", job="llama", started_at=old["started_at"] + 1))
    assert past.latest("llama").id == "later"


def test_many_writers_lose_nothing_and_a_reader_sees_only_whole_reports(state):
    names, past = [f"job-{number}" for number in range(4)], History(state)
    writers = [subprocess.Popen([sys.executable, "-c", SAVES, state, name]) for name in names]
    deadline = time.monotonic() + DEADLINE_S
    try:
        while any(writer.poll() is None for writer in writers) and time.monotonic() < deadline:
            assert {len(report.ending) for report in map(past.latest, names) if report} <= {100_000}
    finally:
        for writer in writers:
            writer.kill()

    assert [writer.wait() for writer in writers] == [0] * 4
    assert [past.latest(name).attempt for name in names] == [49] * 4
    assert len(contents(past.path)) == 4


def before_the_first(monkeypatch, method, meanwhile):
    """Lets another node act just before we call this method of Path."""

    def later(*arguments):
        monkeypatch.setattr(Path, method, original)
        meanwhile()
        return original(*arguments)

    original = getattr(Path, method)
    monkeypatch.setattr(Path, method, later)


def test_a_job_that_is_saved_while_another_node_drops_it_stays(state, monkeypatch):
    monkeypatch.setattr(history, "MAX_JOBS", 2)
    past = History(state)
    for name in ("quiet", "second"):
        past.save(Report(id=name, job=name))
    before_the_first(monkeypatch, "unlink", lambda: past.save(Report(id="quiet", job="quiet", exit_status=1)))
    past.save(Report(id="third", job="third"))

    assert past.latest("quiet").exit_status == 1


def test_a_reader_follows_a_job_that_is_saved_meanwhile(state, monkeypatch):
    past = History(state)
    past.save(Report(id="a", job="a"))
    before_the_first(monkeypatch, "read_bytes", lambda: past.save(Report(id="a", job="a", attempt=1)))

    assert past.latest("a").attempt == 1


def test_a_node_whose_clock_is_behind_still_has_the_last_word(state, monkeypatch):
    History(state).save(Report(id="a", job="a"))
    monkeypatch.setattr(time, "time_ns", lambda: 1)
    History(state).save(Report(id="a", job="a", attempt=1))

    assert History(state).latest("a").attempt == 1


def test_a_failed_save_keeps_the_one_before(state, monkeypatch):
    def full(_):
        raise OSError(122, "Disk quota exceeded")

    past = History(state)
    past.save(Report(id="a", job="a"))
    before = contents(past.path)
    monkeypatch.setattr(os, "fsync", full)

    with pytest.raises(HistoryError, match=r"cannot write the history in .*: Disk quota exceeded"):
        past.save(Report(id="a", job="a", attempt=1))
    assert contents(past.path) == before


@pytest.mark.parametrize("name", ["../../up", "a+b", "~", ".", "ß" * 128, "x" * 128, "v1.2-b_c"], ids=lambda n: n[:8])
def test_any_name_and_id_make_one_private_file(state, name):
    past = History(state)
    past.save(report := Report(id=f"{name}-id", job=name))

    assert (past.latest(name), past.latest(report.id), past.names()) == (report, report, [name])
    assert sorted(stat.S_IMODE(path.stat().st_mode) for path in state.rglob("*")) == [0o600, 0o700]


@pytest.mark.parametrize("damage", [b"", b"\xff" * 100], ids=["empty", "garbage"])
def test_a_damaged_file_costs_only_its_own_job(state, damage):
    past = History(state)
    past.save(Report(id="a", job="a"))
    [path] = past.path.iterdir()
    path.write_bytes(damage)
    past.save(Report(id="b", job="b"))

    assert past.latest("b").id == "b"
    with pytest.raises(HistoryError, match="damaged"):
        past.latest("a")


def test_only_abandoned_drafts_are_cleared_away(state):
    past = History(state)
    past.path.mkdir()
    kept = {f"a+a+1+{time.time_ns()}.draft", "a+a+1+1.later-format", "notes.txt"}
    for name in (*kept, "a+a+1+1.draft"):
        (past.path / name).touch()
    past.save(Report(id="b", job="b"))

    assert {name for name in contents(past.path) if not name.startswith("b+")} == kept
    assert past.names() == ["b"]
