"""What makes a GPU unfit and what does not, against a stand-in for NVML whose second GPU has the faults."""

import asyncio
import importlib.util
import json
import sys

import pytest

from nccl_supervisor.agent.probes import clocks, health
from nccl_supervisor.agent.probes.health import GpuHealth, Outcome, unfitness
from support.sandbox import SCRIPTS

NOT_SUPPORTED, NO_PERMISSION, LOST, RESET_REQUIRED, UNKNOWN = 3, 4, 15, 16, 999
NAMES_OF_THE_FIRST = ["0", "0,-1,1", "0,7,1", "GPU-aaaaaaaa", "GPU-a", "MIG-a1000000", "MIG-GPU-aaaaaaaa/1/0"]
NAMES_OF_THE_SECOND = [None, "1", "0, 1", "GPU-bbbbbbbb", "GPU-a,GPU-b", "MIG-b1000000", "MIG-GPU-bbbbbbbb/1/0"]
PENDING = [0, 1, 1, 0]


@pytest.fixture
def examine(tmp_path, monkeypatch):
    """The checks once `fault` is there. If it comes `later`, the agent has seen the GPUs healthy before."""
    spec = importlib.util.spec_from_file_location("pynvml", SCRIPTS / "fake_nvml" / "pynvml.py")
    nvml = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(nvml)
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.chdir(tmp_path)

    def examine(fault, visible="0,1", *, later=False, **environment):
        gpus = GpuHealth(environment | ({} if visible is None else {"CUDA_VISIBLE_DEVICES": visible}))
        (tmp_path / "gpu-fault").unlink(missing_ok=True)
        if later:
            assert having(Outcome.OK, checks := asyncio.run(gpus.check())) == [check.subject for check in checks]
        (tmp_path / "gpu-fault").write_text(json.dumps(fault))
        return asyncio.run(gpus.check())

    yield examine
    nvml.unstick.set()


def having(outcome, checks):
    return [check.subject for check in checks if check.outcome is outcome]


def assert_only_warns(checks, *subjects):
    assert (unfitness(checks), having(Outcome.WARNING, checks)) == ("", list(subjects))


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("error", [LOST, RESET_REQUIRED, UNKNOWN])
@pytest.mark.parametrize("visible", NAMES_OF_THE_SECOND)
def test_a_lost_gpu_is_unfit_however_it_is_named(examine, visible, error, later):
    assert having(Outcome.FAILED, examine({"errors": {"*": error}}, visible, later=later)) == ["GPU 1"]


@pytest.mark.parametrize("later", [False, True])
@pytest.mark.parametrize("visible", NAMES_OF_THE_FIRST)
def test_another_jobs_lost_gpu_does_not_count(examine, visible, later):
    checks = examine({"errors": {"*": UNKNOWN}}, visible, later=later)

    assert [(check.subject, check.outcome) for check in checks] == [
        (f"GPU 0{part}", Outcome.OK) for part in ("", " memory", " rows", " recovery", " Xid")
    ]


@pytest.mark.parametrize("visible", ["", "-1", "NoDevFiles"])
def test_a_job_without_gpus_has_no_checks(examine, visible):
    assert examine({"errors": {"*": LOST}}, visible) == []


def test_a_gpu_whose_handle_outlives_it_is_lost_only_if_it_once_answered(examine):
    fault = {"errors": {"GetMemoryInfo": UNKNOWN}}

    assert unfitness(examine(fault, later=True)) == "GPU 1: Unknown Error"
    assert_only_warns(examine(fault))


@pytest.mark.parametrize("error", [NOT_SUPPORTED, NO_PERMISSION, UNKNOWN])
@pytest.mark.parametrize("visible", NAMES_OF_THE_SECOND)
def test_a_gpu_that_gives_a_handle_and_tells_nothing_is_fit(examine, visible, error):
    checks = examine({"errors": {"*": error, "GetHandleByIndex": 0}}, visible)

    assert_only_warns(checks)
    assert having(Outcome.SKIPPED, checks)


def test_a_container_in_which_nvml_cannot_start_is_fit(examine):
    [check] = examine({"first": {"errors": {"Init": UNKNOWN}}})

    assert (check.outcome, check.text) == (Outcome.SKIPPED, "NVML cannot tell: Unknown Error")


def test_an_index_counts_only_the_gpus_that_the_job_may_open(examine):
    fault = {"first": {"errors": {"GetHandleByIndex": NO_PERMISSION}}, "action": 1}

    assert having(Outcome.FAILED, examine(fault, "0")) == ["GPU 1 recovery"]


def test_among_several_models_an_index_proves_nothing_unless_cuda_counts_as_nvml_does(examine):
    fault = {"model": "Display adapter", "action": 1}

    assert_only_warns(examine(fault, "1"), "GPU 1 recovery")
    assert unfitness(examine(fault, "1", CUDA_DEVICE_ORDER="PCI_BUS_ID"))
    assert unfitness(examine(fault, "0,1"))


@pytest.mark.parametrize(("visible", "call"), [("GPU-a", "GetUUID"), ("MIG-a1", "GetMigDeviceHandleByIndex")])
def test_a_lost_gpu_is_not_blamed_while_the_name_may_be_a_healthy_ones(examine, visible, call):
    fault = {"first": {"errors": {call: NO_PERMISSION}}, "errors": {"*": LOST}}

    assert_only_warns(examine(fault, visible), "GPU 1")


def test_a_uuid_that_matches_nothing_is_named_and_skipped(examine):
    [check] = examine({}, "GPU-cccc")

    assert (check.outcome, check.text) == (Outcome.SKIPPED, "NVML knows no GPU-cccc")


@pytest.mark.parametrize("capability", [[8, 0], [9, 0], [10, 0]])
@pytest.mark.parametrize("action", [None, 0, 4])
def test_a_contained_ecc_error_only_warns(examine, capability, action):
    fault = {"capability": capability, "ecc": 1, "rows": PENDING, "action": action, "xids": [48, 63, 94]}
    recovery = ["GPU 1 recovery"] if action else []

    assert_only_warns(examine(fault, later=True), "GPU 1 memory", "GPU 1 rows", *recovery, "GPU 1 Xid")


@pytest.mark.parametrize("capability", [[7, 0], [7, 5], [8, 6], [8, 9]])
def test_an_ecc_error_is_fatal_on_a_gpu_that_goes_on_using_the_page(examine, capability):
    checks = examine({"capability": capability, "ecc": 1})

    assert unfitness(checks) == "GPU 1 memory: 1 uncorrectable ECC error since the last reset"


def test_a_failed_remap_is_fatal_and_a_finished_one_is_nothing(examine):
    assert unfitness(examine({"rows": [0, 8, 0, 1]})) == "GPU 1 rows: a bad memory row could not be remapped"
    assert_only_warns(examine({"rows": [3, 2, 0, 0]}))


@pytest.mark.parametrize("action", [1, 2, 4, 6, 7])
def test_the_drivers_call_for_a_reset_counts_though_the_fault_came_before_us(examine, action):
    assert having(Outcome.FAILED, examine({"action": action})) == ["GPU 1 recovery"]


@pytest.mark.parametrize(
    "fault", [{"action": 3}, {"action": 5}, {"action": 99}, {"action": 4, "errors": {"GetRemappedRows": NOT_SUPPORTED}}]
)
def test_a_recovery_action_that_may_leave_the_gpu_usable_only_warns(examine, fault):
    assert_only_warns(examine(fault), "GPU 1 recovery")


@pytest.mark.parametrize("xid", [46, 62, 64, 79, 95, 110, 119, 120, 136, 140, 143, 151, 155, 156, 158])
def test_an_xid_that_always_needs_a_reset_is_fatal(examine, xid):
    assert unfitness(examine({"xids": [13, xid, 45]}, later=True)).startswith(f"GPU 1 Xid: {xid}, ")


@pytest.mark.parametrize("xid", [48, 74, 109, *range(144, 151), 154])
def test_the_driver_decides_on_an_xid_that_only_sometimes_does(examine, xid):
    assert_only_warns(examine({"xids": [xid]}, later=True), "GPU 1 Xid")
    assert unfitness(examine({"xids": [xid], "action": 1}, later=True))


@pytest.mark.parametrize(("xid", "fatal"), [(48, True), (74, True), (109, False), (145, False)])
def test_with_a_driver_too_old_to_decide_the_usual_outcome_is_assumed(examine, xid, fatal):
    assert bool(unfitness(examine({"xids": [xid], "action": None}, later=True))) == fatal


def test_a_pending_remap_does_not_excuse_a_broken_link(examine):
    checks = examine({"xids": [149, 154], "action": 4, "rows": PENDING}, later=True)

    assert unfitness(checks) == "GPU 1 Xid: 149, NVLink error"


def test_a_programs_own_xids_are_not_mentioned(examine):
    assert_only_warns(examine({"xids": [13, 31, 43, 45, 999]}, later=True))


def test_a_lost_gpu_still_has_its_xid_named(examine):
    checks = examine({"xids": [79], "errors": {"*": UNKNOWN}}, "GPU-b", later=True)

    assert unfitness(checks) == "GPU 1: Unknown Error; GPU 1 Xid: 79, the GPU has fallen off the bus"


@pytest.mark.parametrize("visible", ["MIG-b1000000", "MIG-GPU-bbbbbbbb/1/0"])
@pytest.mark.parametrize(("instance", "fatal"), [(1, True), (2, False), (0xFFFFFFFF, True)])
def test_an_xid_in_another_jobs_mig_instance_does_not_count(examine, visible, instance, fatal):
    assert bool(unfitness(examine({"xids": [95], "instance": instance}, visible, later=True))) == fatal


def test_a_driver_that_hangs_on_one_gpu_does_not_hide_the_loss_of_another(examine, monkeypatch):
    monkeypatch.setattr(health, "HEALTH_CHECK_S", 2.0)
    checks = examine({"first": {"errors": {"GetTotalEccErrors": "hang"}}, "errors": {"*": LOST}})

    assert (unfitness(checks), checks[-1].text) == ("GPU 1: GPU is lost", "the driver did not answer in 2 s")


@pytest.mark.gpu
def test_a_healthy_real_gpu_passes_by_index_and_by_uuid():
    import pynvml

    pynvml.nvmlInit()
    device = pynvml.nvmlDeviceGetHandleByIndex(0)
    uuid = pynvml.nvmlDeviceGetUUID(device)
    # Not every GPU remaps rows, but the A100 and its successors do.
    remaps = pynvml.nvmlDeviceGetCudaComputeCapability(device) in ((8, 0), (9, 0), (10, 0))

    for visible in ("0", uuid, uuid[:12]):
        gpus = GpuHealth({"CUDA_VISIBLE_DEVICES": visible})
        for _ in range(2):  # Only the second reads events.
            checks = asyncio.run(gpus.check())
            print(visible, *checks, sep="\n")
            outcomes = {check.subject: check.outcome for check in checks}
            assert list(outcomes) == [f"GPU 0{part}" for part in ("", " memory", " rows", " recovery", " Xid")]
            assert (unfitness(checks), outcomes["GPU 0"]) == ("", Outcome.OK)
            assert outcomes["GPU 0 rows"] is not Outcome.SKIPPED or not remaps


def test_clocks_are_read_by_uuid_and_a_driver_that_hangs_is_given_up(examine, tmp_path, monkeypatch):
    examine({"throttle_reasons": 0x40})
    throttled, unknown = asyncio.run(clocks.read(["GPU-bbbbbbbb", "GPU-c"]))
    assert (throttled.index, throttled.mhz, throttled.most_mhz, throttled.throttle_reasons) == (1, 600, 1980, 0x40)
    assert unknown.trouble == "error 6"

    (tmp_path / "gpu-fault").write_text(json.dumps({"errors": {"*": "hang"}}))
    monkeypatch.setattr(clocks, "GPU_CLOCKS_S", 0.01)
    assert "did not answer" in asyncio.run(clocks.read(["GPU-bbbbbbbb"]))[0].trouble
