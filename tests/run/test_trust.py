"""The token, TLS, and messages that a supervisor must refuse."""

import shutil
import stat
import subprocess
import threading

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from nccl_supervisor.proto.transport import MAX_MESSAGE_BYTES, Endpoint
from nccl_supervisor.proto.v1 import supervisor_pb2 as pb
from support.sandbox import DEADLINE_S

SERVICE = "/nccl_supervisor.v1.Supervisor"
UNTIL_FINISH = ["--no-python", "sh", "-c", "echo up; until [ -e finish ]; do sleep 0.1; done"]


def hello(**spec):
    job = pb.JobSpec(**{"id": "1", "name": "odd", "min_nodes": 2, "max_nodes": 2, "join_timeout_s": 600} | spec)
    return pb.AgentMessage(hello=pb.Hello(job=job, agent_id="a", node="a", workers=1)).SerializeToString()


def status_of(address, method, payloads, token):
    """Sends raw bytes, and keeps its end open until the server ends the call."""
    endpoint, ended = Endpoint(address, token), threading.Event()

    def requests():
        yield from payloads
        ended.wait(DEADLINE_S)

    with endpoint.channel(grpc) as channel, pytest.raises(grpc.RpcError) as raised:
        try:
            list(
                channel.stream_stream(f"{SERVICE}/{method}")(requests(), metadata=endpoint.metadata, timeout=DEADLINE_S)
            )
        finally:
            ended.set()
    return raised.value.code().name


def test_every_call_but_health_needs_the_token(sandbox):
    daemon = sandbox.serve()
    methods = [method.name for method in pb.DESCRIPTOR.services_by_name["Supervisor"].methods]

    assert len(methods) >= 4
    for method in methods:
        assert {status_of(daemon.address, method, [b""], token) for token in ("", "wrong")} == {"UNAUTHENTICATED"}
    with Endpoint(daemon.address).channel(grpc) as channel:
        answer = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest(), timeout=DEADLINE_S)
    assert answer.status == health_pb2.HealthCheckResponse.SERVING


def test_a_missing_token_is_told_from_a_wrong_one(sandbox):
    daemon = sandbox.serve(env={"NCCL_SUPERVISOR_TOKEN": "secret"})

    for token, words in (("", "no token was given"), ("wrong", "has another token")):
        result = sandbox.command("status", f"--supervisor={daemon.address}", env={"NCCL_SUPERVISOR_TOKEN": token})
        assert (result.returncode, words in result.stderr) == (2, True), result.stderr


def test_the_token_is_private_and_appears_nowhere(sandbox):
    daemon = sandbox.serve()
    path = sandbox.folder / "config/nccl-supervisor/token"
    token = path.read_text().strip()
    assert (stat.S_IMODE(path.stat().st_mode), len(token)) == (0o600, 64)

    env = {"NCCL_SUPERVISOR_TOKEN": token}
    job = sandbox.run(f"--supervisor={daemon.address}", "--no-python", "sh", "-c", "env; false", env=env, status=1)
    assert "RANK=0" in job.stdout
    written = [each for each in sandbox.folder.rglob("*") if each.is_file() and each != path]
    assert [each for each in written if token.encode() in each.read_bytes()] == []
    typed = sandbox.script(f"\ufeff{token} \r\n", "typed")
    assert sandbox.command("status", f"--supervisor={daemon.address}", f"--token-file={typed}").returncode == 0


def test_a_bad_message_ends_its_own_stream_and_no_other_job(sandbox):
    daemon = sandbox.serve(env={"NCCL_SUPERVISOR_TOKEN": "secret"})
    job = sandbox.start(f"--supervisor={daemon.address}", *UNTIL_FINISH, env={"NCCL_SUPERVISOR_TOKEN": "secret"})
    job.wait_for_output("up")
    cases = [
        ([pb.AgentMessage(fenced=pb.Fenced()).SerializeToString()], "FAILED_PRECONDITION"),
        ([hello(), hello()], "FAILED_PRECONDITION"),
        ([hello(max_nodes=10**6)], "FAILED_PRECONDITION"),
        ([hello(node_timeout_s=float("nan"))], "FAILED_PRECONDITION"),
        ([hello(name="\x1b[2J")], "FAILED_PRECONDITION"),
        ([hello(), b"\xff" * 64], "INVALID_ARGUMENT"),
        ([hello(), bytes(MAX_MESSAGE_BYTES + 1)], "RESOURCE_EXHAUSTED"),
    ]

    assert [status_of(daemon.address, "Attach", payloads, "secret") for payloads, _ in cases] == [
        code for _, code in cases
    ]
    (sandbox.folder / "finish").touch()
    assert (job.finish().report["attempt"], job.report["incidents"]) == (0, [])
    assert "Traceback" not in daemon.stderr


def test_tls(sandbox):
    if not shutil.which("openssl"):
        pytest.skip("needs openssl, to make a certificate")
    for name in ("ours", "other"):
        command = f"openssl req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
        files = ["-keyout", f"{name}.key", "-out", f"{name}.pem"]
        subprocess.run([*command.split(), *files], cwd=sandbox.folder, check=True, capture_output=True)
    remote = f"--supervisor={sandbox.serve('--tls-cert=ours.pem', '--tls-key=ours.key').address}"

    sandbox.run(remote, "--tls-ca=ours.pem", "--no-python", "true")
    assert sandbox.json("incidents", remote, "--tls-ca=ours.pem")[0]["state"] == "succeeded"
    for flags in ([], ["--tls-ca=other.pem"]):
        result = sandbox.command("status", remote, *flags)
        assert (result.returncode, result.stderr.count("\n")) == (1, 1), result.stderr
    assert "do not fit" in sandbox.command("serve", "--tls-cert=ours.pem", "--tls-key=other.key").stderr
