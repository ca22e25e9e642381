"""What deploy/ says must fit the command line and itself. `make check-deploy` asks the real tools."""

import re
import shlex
import subprocess

import pytest
import yaml

from nccl_supervisor.ncclext.shared.messages import SOCKET_VARIABLE
from nccl_supervisor.proto.v1.report_pb2 import Report
from nccl_supervisor.supervisor.cli.flags.trust import TOKEN_VARIABLE
from nccl_supervisor.supervisor.cli.launch.report_file import ReportFile
from nccl_supervisor.supervisor.cli.main import supervisor
from support.sandbox import REPOSITORY

DEPLOY = REPOSITORY / "deploy"
MANIFESTS = {
    str(path.relative_to(DEPLOY / "kubernetes")): list(yaml.safe_load_all(path.read_text()))
    for path in sorted(DEPLOY.glob("kubernetes/*/*.yaml"))
}


def having(key, tree):
    """Every mapping in `tree` that has this key."""
    if isinstance(tree, dict):
        return [tree] * (key in tree) + having(key, list(tree.values()))
    return [found for branch in tree for found in having(key, branch)] if isinstance(tree, list) else []


def command_in(name):
    text = (DEPLOY / name).read_text().replace("\\\n", "")
    return shlex.split(re.search(r"^(?:srun|ExecStart=).* (supervisor .*)", text, re.MULTILINE)[1])


COMMANDS = [
    *(each["command"] for each in having("command", MANIFESTS) if each["command"][0] == "supervisor"),
    *map(command_in, ["slurm/train.sbatch", "nccl-supervisor.service"]),
]


def test_the_commands_are_found():
    assert {command[1] for command in COMMANDS} == {"agent", "export", "run", "serve"}


@pytest.mark.parametrize("command", COMMANDS, ids=lambda command: command[1])
def test_every_flag_exists(command):
    known = {name for flag in supervisor.commands[command[1]].params for name in flag.opts}
    assert {word.partition("=")[0] for word in command if word.startswith("--")} <= known


def test_every_variable_of_ours_is_read():
    flags = [flag for command in supervisor.commands.values() for flag in command.params]
    known = {flag.envvar for flag in flags if isinstance(flag.envvar, str)}
    used = {variable["name"] for each in having("env", MANIFESTS) for variable in each["env"]}
    ours = {name for name in used if name.startswith(("NCCL_SUPERVISOR_", "PET_"))}
    assert ours - known - {SOCKET_VARIABLE} == {TOKEN_VARIABLE, "NCCL_SUPERVISOR_RUNTIME_DIR"}


JOBS = ["run/job.yaml", "sidecar/job.yaml", "kubeflow/trainjob.yaml"]


@pytest.mark.parametrize("name", JOBS)
def test_a_missing_peer_or_supervisor_does_not_fail_a_job_at_once(name):
    [job] = having("podFailurePolicy", MANIFESTS[name])
    fatal = [rule["onExitCodes"]["values"] for rule in job["podFailurePolicy"]["rules"] if rule["action"] == "FailJob"]

    assert not any(1 in statuses for statuses in fatal)
    assert (job["backoffLimitPerIndex"] > 0, job["maxFailedIndexes"], "backoffLimit" in job) == (True, 0, False)
    assert int(re.search(r"join_timeout=(\d+)'", str(job))[1]) >= 3600


@pytest.mark.parametrize("name", JOBS)
def test_a_job_needs_no_rdma_unless_the_option_is_added(name):
    assert not re.search("rdma/|IPC_LOCK", str(MANIFESTS[name]))
    assert "components" not in MANIFESTS[f"{name.partition('/')[0]}/kustomization.yaml"][0]


@pytest.mark.parametrize("name", JOBS)
def test_a_job_can_reach_the_supervisor(name):
    [service], [policy] = MANIFESTS["supervisor/service.yaml"], MANIFESTS["supervisor/network-policy.yaml"]
    [secret] = MANIFESTS["supervisor/kustomization.yaml"][0]["secretGenerator"]
    [port] = [each["port"] for each in service["spec"]["ports"] if each["name"] == "grpc"]
    [rule] = [each for each in policy["spec"]["ingress"] if each["ports"] == [{"port": "grpc"}]]
    [pod] = [each["template"] for each in having("template", MANIFESTS[name]) if is_pod(each["template"])]

    assert f"{service['metadata']['name']}:{port}'" in str(pod)
    assert rule["from"][0]["podSelector"]["matchLabels"].items() <= pod["metadata"]["labels"].items()
    assert having("secretKeyRef", pod) == [{"secretKeyRef": {"name": secret["name"], "key": secret["files"][0]}}]


@pytest.mark.parametrize("name", JOBS)
def test_a_job_has_the_volume_and_the_memory_for_its_kept_state(name):
    text, [claim] = str(MANIFESTS[name]), MANIFESTS["checkpoints/volume.yaml"]
    [volume] = having("persistentVolumeClaim", MANIFESTS[name])
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    folder = re.search(r"(?:--keep-dir=|KEEP_DIR', 'value': ')(/\w+)/", text)[1]
    trainers_and_sidecars = [each for each in having("volumeMounts", MANIFESTS[name]) if each["name"] != "export"]
    assert all({"name": volume["name"], "mountPath": folder} in each["volumeMounts"] for each in trainers_and_sidecars)
    [limits] = having("nvidia.com/gpu", MANIFESTS[name])
    assert int(re.search(r"--keep-memory=(\d+)G", text)[1]) < int(limits["memory"].removesuffix("Gi"))


def is_pod(template):
    return "containers" in template["spec"]


@pytest.mark.parametrize("name", ["run/job.yaml", "sidecar/job.yaml"])
def test_a_job_has_a_pod_for_each_node(name):
    spec = MANIFESTS[name][0]["spec"]
    assert spec["parallelism"] == spec["completions"]
    assert f"--nnodes={spec['completions']}" in spec["template"]["spec"]["containers"][0]["command"]


@pytest.mark.parametrize(("state", "has_succeeded"), [("SUCCEEDED", True), ("FAILED", False)])
def test_the_slurm_script_can_tell_a_success_from_the_report(tmp_path, state, has_succeeded):
    [pattern] = re.findall(r"grep -qs '(.*)' \"\$report\"", (REPOSITORY / "deploy/slurm/train.sbatch").read_text())
    ReportFile.checked(str(tmp_path / "report")).write(Report(version=1, job="llama", state=state))

    assert (subprocess.run(["grep", "-qs", pattern, tmp_path / "report"]).returncode == 0) == has_succeeded
