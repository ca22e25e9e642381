"""`--http`: who may read what, the metrics, and the alert rules."""

import re
import shutil
import socket
import ssl
import subprocess
from pathlib import Path

import pytest

from nccl_supervisor.supervisor.view.web.listening import MAX_CONNECTIONS
from support.monitored import ENV, HTTP, TOKEN, Site
from support.sandbox import DEADLINE_S, REPOSITORY, wait_for

ALERTS = REPOSITORY / "deploy/alerts.yaml"
GUARDED = ["/metrics", "/api/jobs", "/api/job?id=a-id", "/api/rank?id=a-id&rank=0", "/api/evidence?id=a-id&rank=0"]


def promtool(*arguments, text=None):
    if not shutil.which("promtool"):
        pytest.skip("needs Prometheus's promtool on PATH")
    result = subprocess.run(["promtool", *map(str, arguments)], input=text, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_routes_are_guarded_and_bad_clients_do_no_harm(daemon, start_job):
    site = daemon.site
    start_job(daemon, "a")

    assert [site.request(path).status for path in GUARDED] == [200, 200, 200, 200, 404]
    assert {site.request(path, token).status for path in GUARDED for token in ("", "wrong", "é")} == {401}
    assert {site.request(path, method=method).status for path in GUARDED for method in ("POST", "DELETE")} == {405}
    assert site.request("/healthz", token="").text == "ok\n"
    assert "default-src 'none'" in site.request("/", token="").headers["Content-Security-Policy"]
    bad = ["/../routes.py", "/api/job?id=b", "/api/rank?id=a-id&rank=4", "/api/rank?id=a-id&rank=-1"]
    assert [site.request(path).status for path in bad] == [404, 404, 404, 400]

    idle = [socket.create_connection(("127.0.0.1", site.port), DEADLINE_S) for _ in range(MAX_CONNECTIONS)]
    for _ in range(3):
        assert site.request("/healthz").status == 200
        idle.append(socket.create_connection(("127.0.0.1", site.port), DEADLINE_S))
    idle[0].settimeout(10)
    assert idle[0].recv(1) == b""
    idle[-1].sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {TOKEN}\0\r\n\r\n".encode())
    assert b" 400 " in idle[-1].recv(100)
    for connection in idle:
        connection.close()


def test_metrics_follow_a_job_and_cost_its_workers_nothing(daemon, start_job):
    site, odd_name = daemon.site, 'say "hi" \\'
    job, large = start_job(daemon, "small", max_restarts=1), start_job(daemon, odd_name, workers=256)
    site.wait_for_metric("small", "training", 1)
    site.wait_for_metric(odd_name, "ranks:running", 512)
    assert site.metrics(odd_name).keys() == site.metrics("small").keys()
    assert site.request("/api/job?id=small-id").status == 200
    assert (job.looks, large.looks) == (0, 0)

    job.hang(1)
    site.wait_for_metric("small", "ranks:waiting", 3)
    wait_for(lambda: site.metrics("small")["longest_wait_seconds"] > 0, "the age of the wait")
    job.crash(2, "first")
    site.wait_for_metric("small", "attempts_total", 2)
    job.crash(2, "second")
    site.wait_for_metric("small", "state:failed", 1)
    ended = site.metrics("small")
    expected = {"incidents_total:crash": 2, "incidents_total:hang": 0, "restarts_used": 1, "training": 0}
    assert {name: ended[name] for name in expected} == expected
    assert ended["lost_seconds"] > 0
    assert ended["training_seconds"] > 0

    text = site.request("/metrics").text
    assert set(re.findall(r"nccl_supervisor_\w+", ALERTS.read_text())) <= set(re.findall(r"# TYPE (\w+)", text))
    promtool("check", "metrics", text=text)


def test_the_alert_rules():
    promtool("check", "rules", ALERTS)
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yaml"))


def test_run_serves_with_tls_and_a_token_of_its_own(sandbox):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make a certificate")
    command = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=a -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-keyout=key", "-out=pem"], cwd=sandbox.folder, check=True, capture_output=True)
    until_finish = ["--no-python", "sh", "-c", "echo up; until [ -e finish ]; do sleep 0.05; done"]
    job = sandbox.start(HTTP, "--tls-cert=pem", "--tls-key=key", "--job=own", *until_finish)
    site = Site(job, ssl.create_default_context(cafile=sandbox.folder / "pem"))
    job.wait_for_output("up")

    token = (sandbox.folder / "config/nccl-supervisor/token").read_text().strip()
    assert 'job_name="own"' in site.request("/metrics", token).text
    assert site.url.startswith("https://")
    (sandbox.folder / "finish").touch()
    assert token not in job.finish().stderr


def test_a_node_that_does_not_host_says_that_the_flags_have_no_effect(sandbox, daemon, receiver):
    flags = [f"--supervisor={daemon.address}", f"--http=127.0.0.1:{daemon.site.port}", f"--webhook={receiver.url}"]
    job = sandbox.run(*flags, "--no-python", "true", env=ENV)

    assert job.stderr.count("--http and --webhook: no effect here") == 1
    assert receiver.messages == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("run --http=127.0.0.1:{port} --no-python echo started", "address already in use"),
        ("serve --listen=127.0.0.1:0 --http=8080", "give HOST:PORT"),
        ("run --webhook=hooks/hush-hush --no-python echo started", "give an http:// or https:// URL"),
    ],
)
def test_bad_flags_get_one_line(sandbox, arguments, words):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        result = sandbox.command(*arguments.format(port=taken.getsockname()[1]).split())

    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (2, "", 1), result.stderr
    assert words in result.stderr
    assert "hush-hush" not in result.stderr
