"""Which jobs the page and the metrics show: those of the history, and one whose ending is taken back."""

import asyncio
import shutil
import threading
import time
from types import SimpleNamespace

from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.server.jobs import Jobs
from nccl_supervisor.supervisor.server.storage.history import History
from nccl_supervisor.supervisor.view.web import board, metrics
from nccl_supervisor.supervisor.view.web.board import Board
from support.made_up import all_lost, training
from support.sandbox import DEADLINE_S, REPOSITORY


def failed(name, ago_s):
    return training(job=name, id=name, state="FAILED", exit_status=1, updated_at=time.time() - ago_s)


def conditions(entries):
    return [(each.report.job, each.summary.condition.value) for each in entries]


def entries_of(history, **options):
    async def read():
        return await Board(Jobs(history, print, **options)).entries()

    return asyncio.run(read())


def host_of(report):
    return SimpleNamespace(spec=SimpleNamespace(id=report.id), ended=False, report=lambda: report)


def test_the_history_is_listed_and_sets_off_no_old_alert(tmp_path, monkeypatch):
    monkeypatch.setattr(board, "_HISTORY_S", DEADLINE_S)
    history = History(tmp_path)
    for report in (failed("old", 3700), failed("new", 3500), training(updated_at=time.time()), failed("damaged", 0)):
        history.save(report)
    next(history.path.glob("damaged*")).write_bytes(b"\xff")
    entries = entries_of(history)

    assert conditions(entries) == [("old", "failed"), ("new", "failed"), ("llama", "unknown")]
    assert not any(each.summary.training for each in entries)
    text = metrics.exposition(entries).decode()
    assert [name for name in ("old", "new", "llama") if f'job_name="{name}"' in text] == ["new"]
    assert entries_of(history, only="llama") == []


def test_the_history_of_the_first_release_is_listed(tmp_path, monkeypatch):
    monkeypatch.setattr(board, "_HISTORY_S", DEADLINE_S)
    shutil.copy(REPOSITORY / "tests/history/release-0.1.0/history.db", tmp_path)
    history = History(tmp_path)

    assert (
        {each.report.id for each in entries_of(history)}
        == {history.latest(name).id for name in history.names()}
        != set()
    )


def test_a_hung_disk_holds_up_no_reader_and_its_late_answer_replaces_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(board, "_HISTORY_S", 0.01)
    history, disk = History(tmp_path), threading.Event()
    history.recent = lambda _: disk.wait(DEADLINE_S) and [failed("old", 60), all_lost()]

    async def story():
        jobs = Jobs(history, print)
        jobs.named = lambda _: [host_of(training())]
        shown = Board(jobs)
        before = await shown.entries()
        disk.set()
        while len(after := await shown.entries()) == 1:
            await asyncio.sleep(0.01)
        return conditions(before), conditions(after)

    before, after = asyncio.run(asyncio.wait_for(story(), DEADLINE_S))
    assert (before, after) == ([("llama", "training")], [("old", "failed"), ("llama", "training")])


def test_a_job_that_ends_and_comes_back_is_shown_once_and_keeps_its_counts(tmp_path):
    async def story():
        jobs, found = Jobs(History(tmp_path), print), []
        shown, back = Board(jobs), training(incidents=all_lost().incidents)
        for report in (training(), all_lost(), back, all_lost()):
            jobs.named = lambda _, report=report: [] if report.HasField("exit_status") else [host_of(report)]
            jobs.listeners[0](report)
            [entry] = await shown.entries()
            found.append((entry.summary.condition.value, entry.incidents_by_kind[Incident.NODE]))
        return found

    assert asyncio.run(story()) == [("training", 0), ("failed", 1), ("training", 1), ("failed", 1)]
