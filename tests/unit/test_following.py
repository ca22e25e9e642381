"""How `status --watch` follows jobs, with a client whose answers are scripted."""

import threading

import click
import pytest

from nccl_supervisor.proto.transport import Endpoint
from nccl_supervisor.supervisor.cli.client.client import Client
from nccl_supervisor.supervisor.cli.client.following import Follower
from support.made_up import training


class ScriptedClient:
    def __init__(self, *answers):
        self.answers, self.endings, self.looks = list(answers), {}, []

    def running(self, job, look):
        self.looks.append(look)
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        return answer

    def ending(self, job_id):
        return self.endings.get(job_id)


def test_it_outlasts_a_supervisor_and_finds_the_end():
    gone = click.ClickException("no answer")
    follower = Follower(client := ScriptedClient([training()], gone, [training(attempt=1)], [], []), "llama", None)
    polls = [follower.poll() for _ in range(4)]
    assert [(poll.reports[0].attempt, poll.unanswered, poll.problems, poll.is_last) for poll in polls] == [
        (0, [], [], False),
        (0, ["1"], ["no answer"], False),
        (1, [], [], False),
        (1, ["1"], [], False),
    ]
    client.endings["1"] = training(state="FAILED", exit_status=1)
    assert follower.poll().is_last


def test_grpc_runs_where_ctrl_c_cannot_interrupt_it(monkeypatch):
    threads = []

    def channel(*_):
        threads.append(threading.current_thread())
        raise click.ClickException("far enough")

    monkeypatch.setenv("NCCL_SUPERVISOR_TOKEN", "secret")
    monkeypatch.setattr(Endpoint, "channel", channel)
    with pytest.raises(click.ClickException, match="far enough"):
        Client({"supervisor": "127.0.0.1:1", "token_file": None, "tls_ca": None}).running("")
    assert threads != [threading.main_thread()]


def test_a_wrong_address_fails_at_once():
    with pytest.raises(click.ClickException):
        Follower(ScriptedClient(click.ClickException("no answer")), "", None).poll()


def test_a_job_that_is_launched_again_replaces_its_old_self():
    follower = Follower(ScriptedClient([training()], [], [training(id="2")]), "llama", None)
    assert [[report.id for report in follower.poll().reports] for _ in range(3)] == [["1"], ["1"], ["2"]]


def test_ended_jobs_do_not_pile_up_beside_one_that_runs():
    short = [training(job=f"short-{number}", id=f"short-{number}") for number in range(9)]
    follower = Follower(client := ScriptedClient([training(), *short], [training()]), "", None)
    client.endings = {each.id: training(job=each.job, id=each.id, exit_status=0) for each in short}
    assert [len(follower.poll().reports) for _ in range(2)] == [10, 4]


def test_it_looks_rarely_at_a_job_that_trains():
    follower = Follower(client := ScriptedClient(*[[training()]] * 3), "", None)
    assert [follower.pause_s(follower.poll()) for _ in range(3)] == [1, 1, 1]
    assert client.looks == [True, False, False]
