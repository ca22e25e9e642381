import pytest

from support.monitored import ENV, HTTP, TOKEN, Receiver, Site
from support.scripted import ScriptedJob


@pytest.fixture
def daemon(sandbox):
    served = sandbox.serve(HTTP, env=ENV)
    served.site = Site(served)
    yield served
    assert "Traceback" not in served.stderr
    assert TOKEN not in served.stderr


@pytest.fixture
def start_job():
    jobs = []

    def start(daemon, name, **settings):
        jobs.append(ScriptedJob(daemon.address, TOKEN, name, **settings))
        return jobs[-1]

    yield start
    for job in jobs:
        job.close()


@pytest.fixture
def receiver():
    with Receiver() as server:
        yield server
        server.answering.set()
        server.shutdown()
