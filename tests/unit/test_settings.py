"""A setting as people type it gives what the clean one gives, or an error that names its source."""

import os
import signal

import click
import pytest

from nccl_supervisor.proto.text import duration_text
from nccl_supervisor.supervisor.cli import main
from nccl_supervisor.supervisor.cli.commands.run import run
from nccl_supervisor.supervisor.cli.flags import values, variables


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    own = {"HOME": str(tmp_path), "PATH": os.environ["PATH"], "GRPC_VERBOSITY": "NONE"}
    monkeypatch.setattr(os, "environ", own)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").touch()
    handlers = {number: signal.getsignal(number) for number in (signal.SIGUSR1, signal.SIGUSR2)}
    yield own
    for number, handler in handlers.items():
        signal.signal(number, handler)


def parsed(*words):
    variables.tidy(os.environ)
    return run.make_context("run", [*words, "train.py"]).params


DURATIONS = {"90": 90, " 90 S\r": 90, "5min": 300, "5M": 300, "1h30m": 5400, "1 hour 30 mins": 5400, "1.5h": 5400}
DURATIONS |= {"2d": 172_800, "500ms": 0.5, "1e3": 1000, "01:30:00": 5400, "1-00:00:10": 86_410, "5\xa0min": 300}


@pytest.mark.parametrize(("text", "seconds"), DURATIONS.items())
def test_durations(text, seconds):
    assert values.seconds(text) == seconds


@pytest.mark.parametrize("text", ["", "1:30", "1h30", "1,5h", "1,000", "30m1h", "1m1m", "5 months", "-5m", "h", "inf"])
def test_a_duration_is_never_guessed(text):
    assert values.seconds(text) is None


@pytest.mark.parametrize("seconds", [1.8, 250, 11_100, 183_600])
def test_a_duration_that_we_print_can_be_typed_back(seconds):
    assert values.seconds(duration_text(seconds)) == seconds


@pytest.mark.parametrize(
    ("typed", "clean"),
    [
        ("--standby=OFF", "--standby=off"),
        ("--standby=false", "--standby=off"),
        ("--stall-timeout=Off", "--nnodes=1:1"),
        ("--max-backoff=off", "--max-backoff=0"),
        ("--keep-memory=OFF", "--keep-memory=0"),
        ("--rdzv-backend=C10D", "--rdzv-backend=c10d"),
        ("--tee=3\r", "--tee=3"),
    ],
)
def test_flags(typed, clean):
    assert parsed(typed) == parsed(clean)


@pytest.mark.parametrize("form", ["{} ", "{}\r", "\t{} \r\n", '"{}"', "'{}'\r", "{}  # as last week"])
def test_variables(environment, form):
    clean = {"NCCL_SUPERVISOR_JOB": "llama", "NCCL_SUPERVISOR_STANDBY": "gpu", "NCCL_SUPERVISOR_REPORT": "a b.json"}
    clean |= {"PET_STANDALONE": "1", "PET_TEE": "3", "PET_RDZV_ID": "x", "PET_MASTER_ADDR": "node-a", "PET_NNODES": ""}
    environment.update(clean)
    expected = parsed()
    environment.update({name: form.format(value) for name, value in clean.items()})

    assert parsed() == expected


def test_a_prefix_keeps_its_spaces_and_a_token_its_quotes(environment):
    environment.update(PET_LOG_LINE_PREFIX_TEMPLATE="${rank}: \r", NCCL_SUPERVISOR_TOKEN="'a'")

    assert parsed()["log_line_prefix_template"] == "${rank}: "
    assert environment["NCCL_SUPERVISOR_TOKEN"] == "'a'"


def test_a_tilde_is_the_home_folder(environment, tmp_path):
    environment.update(NCCL_SUPERVISOR_TOKEN_FILE="~/token", NCCL_SUPERVISOR_STATE_DIR="~/state\r")
    flags = parsed("--log-dir=~/logs", "--report=~/report", "--job=~")

    found = [flags["token_file"], environment["NCCL_SUPERVISOR_STATE_DIR"], flags["log_dir"], flags["report"]]
    assert found == [str(tmp_path / name) for name in ("token", "state", "logs", "report")]
    assert flags["job"] == "~"


def test_signals():
    assert values.signals("sigterm, INT,1") == [signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
    with pytest.raises(click.UsageError, match="kill is no signal to stop on"):
        values.signals("kill")


def refusal(monkeypatch, capsys, *words):
    monkeypatch.setattr("sys.argv", ["supervisor", "run", *words, "train.py"])
    with pytest.raises(SystemExit, match="2"):
        main.main()
    return capsys.readouterr().err


@pytest.mark.parametrize(
    "setting",
    [
        "NCCL_SUPERVISOR_HANG_TIMEOUT=off",
        "NCCL_SUPERVISOR_SUPERVISOR=a:b",
        "NCCL_SUPERVISOR_REPORT=missing/report.json",
        "NCCL_SUPERVISOR_KEEP_EVERY=5min",
        "NCCL_SUPERVISOR_PRELOAD=a-b",
        "NCCL_SUPERVISOR_HTTP=localhost",
        "PET_NNODES=3:2",
        "PET_TEE=4",
        "PET_NPROC_PER_NODE=0",
        "PET_SIGNALS_TO_HANDLE=SIGNOPE",
        "TORCH_ELASTIC_SHUTDOWN_TIMEOUT=1:30",
    ],
)
def test_an_error_names_its_variable_and_no_other(environment, monkeypatch, capsys, setting):
    name, value = setting.split("=")
    environment.update({name: value, "PET_ROLE": "trainer"})

    said = refusal(monkeypatch, capsys)
    assert said.endswith(f". {name} is set to {value!r}.\n")
    assert "PET_ROLE" not in said


def test_a_variable_that_a_flag_overrides_is_not_blamed(environment, monkeypatch, capsys):
    environment["PET_MAX_RESTARTS"] = "3"

    assert "PET_" not in refusal(monkeypatch, capsys, "--max-restarts=lots")
