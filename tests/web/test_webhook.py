"""`--webhook`, against a local server."""

import base64
import email
import email.utils
import math
import time

import pytest

from nccl_supervisor.supervisor.view.webhook import poster
from nccl_supervisor.supervisor.view.webhook.retry_after import retry_after_s
from support.monitored import ENV
from support.sandbox import DEADLINE_S, wait_for

SHOUT = "<!channel> ``` <https://example.invalid|click> & @here"
CRASHES = f"""
import os
print("started", dict(os.environ), flush=True)
raise ValueError({SHOUT!r})
"""


def events(receiver):
    return [(message["event"], message["attempt"]) for message in receiver.messages]


def test_each_incident_and_the_end_are_posted_once(sandbox, receiver):
    env = ENV | {"NCCL_SUPERVISOR_WEBHOOK": receiver.url, "PYTHONPROFILEIMPORTTIME": "1"}
    job = sandbox.run("--job=llama", "--max-restarts=1", sandbox.script(CRASHES), env=env, status=1)

    assert events(receiver) == [("incident", 0), ("incident", 1), ("end", 1)]
    first, second, end = receiver.messages
    assert [first["incident"][name] for name in ("kind", "ranks", "action")] == ["crash", [0], "restart"]
    assert first["incident"]["nodes"] == [job.report["ranks"][0]["node"]]
    assert SHOUT in first["incident"]["summary"]
    assert (second["incident"]["action"], end["job"], end["state"], end["exit_status"]) == (
        "fail",
        "llama",
        "failed",
        1,
    )
    for text in (message["text"] for message in receiver.messages):
        assert "&lt;!channel&gt;" in text
        assert text.count("```") == 2
        assert [live for live in ("<", "@here", "://") if live in text] == []
    assert "'RANK': '0'" in job.stdout
    assert "hush-hush" not in job.stdout + job.stderr
    assert ("grpc" in job.stderr, "aiohttp" in job.stderr) == (True, False)


def test_a_silent_receiver_delays_nothing_and_an_inherited_incident_is_not_posted(sandbox, receiver, start_job):
    receiver.answering.clear()
    earlier = {"kind": "HANG", "summary": "under an earlier supervisor", "at": time.time()}
    daemon = sandbox.serve(f"--webhook={receiver.url}", env=ENV)
    job = start_job(daemon, "llama", inherited=[earlier])
    job.crash(1, "first")
    receiver.wait_for(1)
    job.crash(1, "second")
    job.finish()
    assert len(sandbox.json("incidents")[0]["incidents"]) == 3
    daemon.process.terminate()
    daemon.finish(143)

    # All that happened before the first message had used up its tries.
    assert job.exit_status == 0
    assert {message["incident"]["summary"].split()[-1] for message in receiver.messages} == {"first"}
    assert daemon.stderr.count("a message to --webhook is lost: the receiver did not answer before") == 1
    assert "hush-hush" not in daemon.stderr


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(poster, "PAUSES_S", (0, 0, 0))
    return []


@pytest.mark.parametrize(
    ("statuses", "tries", "lost"), [([503, 429], 3, False), ([500] * 4, 4, True), ([404], 1, True), ([302], 1, True)]
)
def test_retries_are_bounded(receiver, warnings, statuses, tries, lost):
    receiver.statuses = list(statuses)
    sender = poster.Webhook(receiver.url.replace("//", "//me:p%40ss@"), warnings.append)
    sender.post({"n": 1})
    sender.post({"n": 2})
    receiver.wait_for(tries + 1)

    assert [message["n"] for message in receiver.messages] == [1] * tries + [2]
    assert [f"answered {statuses[-1]}" in warning for warning in warnings] == [True] * lost
    assert receiver.headers["Authorization"] == f"Basic {base64.b64encode(b'me:p@ss').decode()}"


@pytest.mark.parametrize("form", ["seconds", "date"])
def test_a_retry_waits_as_long_as_the_receiver_asks(receiver, warnings, form):
    value = "1" if form == "seconds" else email.utils.formatdate(time.time() + 3, usegmt=True)
    receiver.statuses, receiver.refusal_headers = [429], {"Retry-After": value}
    poster.Webhook(receiver.url, warnings.append).post({})
    receiver.wait_for(2)

    assert receiver.times[1] - receiver.times[0] >= 1
    assert warnings == []


def test_the_pause_is_bounded_and_holds_for_the_next_message_too(receiver, warnings, monkeypatch):
    monkeypatch.setattr(poster, "PAUSES_S", ())
    monkeypatch.setattr(poster, "MAX_RETRY_AFTER_S", 0.5)
    receiver.statuses, receiver.refusal_headers = [503], {"Retry-After": "86400"}
    sender = poster.Webhook(receiver.url, warnings.append)
    sender.post({"n": 1})
    sender.post({"n": 2})
    receiver.wait_for(2)

    assert [message["n"] for message in receiver.messages] == [1, 2]
    assert receiver.times[1] - receiver.times[0] >= 0.5


def test_at_exit_a_pause_that_fits_is_kept(receiver, warnings):
    receiver.statuses, receiver.refusal_headers = [429], {"Retry-After": "1"}
    sender = poster.Webhook(receiver.url, warnings.append)
    sender.post({})
    sender.flush(DEADLINE_S)

    assert receiver.times[1] - receiver.times[0] >= 1
    assert warnings == []


def test_a_long_pause_holds_up_neither_a_restart_nor_the_exit(sandbox, receiver):
    receiver.statuses, receiver.refusal_headers = [429], {"Retry-After": str(2 * DEADLINE_S)}
    flags = [f"--webhook={receiver.url}", "--max-restarts=1"]
    job = sandbox.run(*flags, "--no-python", "false", env=ENV, status=1)

    assert (events(receiver), job.report["attempt"]) == ([("incident", 0)], 1)
    assert job.stderr.count("is lost: the receiver asked for a pause that lasts beyond our exit") == 1


@pytest.mark.parametrize(
    ("value", "seconds"),
    [
        ("120 ", 120),
        pytest.param("9" * 5000, math.inf, id="huge"),
        ("Tue, 03 Mar 2020 10:00:30 GMT", 30),
        ("Tuesday, 03-Mar-20 10:00:30 GMT", 30),
        ("Tue Mar  3 10:00:30 2020", 30),
        ("Tue, 03 Mar 2020 09:00:00 GMT", 0),
        ("Tue, 03 Mar 99999999999999999999 10:00:30 GMT", 0),
        *((odd, 0) for odd in ("", "-5", "nan", "soon", "²")),
    ],
)
def test_retry_after_is_read_by_the_receivers_own_clock(value, seconds):
    headers = email.message_from_string(f"Date: Tue, 03 Mar 2020 10:00:00 GMT\nRetry-After: {value}\n")
    assert retry_after_s(headers) == seconds


def test_without_the_receivers_date_our_clock_counts():
    headers = email.message_from_string(f"Retry-After: {email.utils.formatdate(time.time() + 3600, usegmt=True)}")
    assert retry_after_s(headers) == pytest.approx(3600, abs=DEADLINE_S)


def test_a_silent_receiver_is_given_up_on(receiver, warnings, monkeypatch):
    monkeypatch.setattr(poster, "TIMEOUT_S", 0.02)
    receiver.answering.clear()
    poster.Webhook(receiver.url, warnings.append).post({})

    assert "no answer in 0.02 s" in wait_for(lambda: warnings, "a warning")[0]


def test_a_full_queue_drops_the_oldest(receiver, warnings, monkeypatch):
    monkeypatch.setattr(poster, "MAX_QUEUED", 2)
    monkeypatch.setattr(poster, "TIMEOUT_S", DEADLINE_S)
    receiver.answering.clear()
    sender = poster.Webhook(receiver.url, warnings.append)
    for number in range(6):
        sender.post({"n": number})
        receiver.wait_for(1)
    receiver.answering.set()
    sender.flush(DEADLINE_S)

    assert [message["n"] for message in receiver.messages] == [0, 4, 5]
    assert len(warnings) == 1


def test_what_is_no_url():
    bad = ["file:///hook", "http://", "http://host:port/", "http://[::1/", "https://host/a b", "https://höst/"]

    assert list(filter(poster.is_valid_url, [*bad, "https://[::1]:8443/a?b=c"])) == ["https://[::1]:8443/a?b=c"]
