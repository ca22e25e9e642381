"""Secrets are taken out of text, and what only resembles one stays. Every value here is made up."""

import json
import urllib.parse

import pytest

from nccl_supervisor.agent.system import log_reading
from nccl_supervisor.proto.redaction import MASK, Secrets
from nccl_supervisor.proto.v1.node_record_pb2 import LogFile

LONG = "made-up/" + "Zq9x" * 4 + "-and-more-of-it"


def knowing(environment=None, command=()):
    secrets = Secrets()
    secrets.learn_environment(environment or {})
    secrets.learn_command(command)
    return secrets


@pytest.mark.parametrize(
    "name",
    [
        *("HF_TOKEN", "WANDB_API_KEY", "AWS_SECRET_ACCESS_KEY", "AWS_ACCESS_KEY_ID", "PGPASSWORD"),
        *("SLACK_WEBHOOK_URL", "MYSQL_PWD", "SMTP_PW", "SECRETKEY", "OPENAI_API_KEYS"),
    ],
)
@pytest.mark.parametrize("printed", [str, repr, json.dumps, urllib.parse.quote_plus])
def test_a_variables_value_goes_however_it_is_printed(name, printed):
    value = 'made/up"väl\\ue'
    assert knowing({name: value}).hide_known(f"got {printed(value)}!").translate({34: "", 39: ""}) == f"got {MASK}!"


@pytest.mark.parametrize(
    ("value", "secret"),
    [
        ("postgres://me:sesame@db/runs", "sesame"),
        ("https://made-up-with-no-user@git.invalid/x", "made-up-with-no-user"),
        ("Ab3" * 9, "Ab3" * 9),
        ("https://store.invalid/data?sv=1&sig=madeup123", "madeup123"),
    ],
)
def test_a_secret_is_found_under_any_name(value, secret):
    assert knowing({"THING": value}).hide_known(f"<{secret}>") == f"<{MASK}>"


def test_the_pieces_of_a_secret_go_too():
    secrets = knowing({"MY_TOKEN": LONG, "HOOK": "https://chat.invalid/services/T1/B2/madeup"})

    assert secrets.hide_known(f"{LONG[:20]} ... {LONG[-14:]}") == f"{MASK} ... {MASK}"
    assert secrets.hide_known("with url: /services/T1/B2/madeup") == f"with url: /{MASK}"


@pytest.mark.parametrize(
    "words",
    [["--api-key", "opensesame"], ["--hf_token=opensesame"], ["wandb.apiKey=opensesame"], ["x --password opensesame"]],
)
def test_a_secret_on_the_command_line_is_known_elsewhere_too(words):
    assert knowing(command=["train.py", *words]).hide_known("bad opensesame") == f"bad {MASK}"


@pytest.mark.parametrize(
    "text",
    [
        "login(token='{}')",
        '{{"password": "{}"}}',
        "Authorization: Bearer {}",
        "export API_KEY={}",
        "https://me:{}@host.invalid/",
        "GET /x?access_token={}&y=1",
        "hf_{}{}",
        "https://hooks.slack.com/services/{}",
        "-----BEGIN RSA PRIVATE KEY-----\n{}\n",
    ],
)
def test_what_has_the_look_of_a_secret_goes_unless_the_text_is_for_a_verdict(text):
    text = text.format("madeUp12345", "madeUp12345")

    assert "madeUp" not in Secrets().hide(text)
    assert Secrets().hide_known(text) == text


def test_lookalikes_stay():
    environment = {"TOKENIZERS_PARALLELISM": "false", "HF_TOKEN_PATH": "/home/me/token", "MAX_TOKEN": "4096"}
    environment |= {"PWD": "/home/me", "HOSTNAME": "trainer-7d9f8b6c5-x2k4j", "USE_AUTH_TOKEN": "true"}
    command = ["--tokenizer", "gpt2-large", "--sort-key", "length", "--eos_token=<|endoftext|>", "--token-file=/t/x"]
    environment |= {"DATABASE_URL": "postgres://train@db/runs", "REMOTE": "ssh://root@host/root/train.py"}
    command += ["--token-mixer", "attention", "--pass=second", "--sort-keys", "length,name"]
    code = "token = tokenizer(text1); KeyError: 'weights'; key = cache[index1]; tokens: 1234567890"
    text = " ".join([*environment.values(), *command, code])

    assert knowing(environment, command).hide(text) == text


def test_a_short_password_goes_too():
    assert knowing({"DB_PASS": "abc123"}, ["--pwd", "s3same"]).hide_known("abc123 s3same") == f"{MASK} {MASK}"


def test_colours_hide_no_secret_in_a_tail(tmp_path):
    lines = [
        "\x1b[36mapi_key\x1b[0m=\x1b[35mmadeUp12345\x1b[0m",
        "\x1b[1mhf_" + "madeUp1" * 4,
        "open-\x1b[1;36m42\x1b[0m",
    ]
    (tmp_path / "log").write_text("\n".join(lines))
    piece = log_reading.read_redacted(LogFile(path=str(tmp_path / "log")), None, 1000, Secrets(["open-42"]))

    assert piece.data.decode().split() == [f"api_key={MASK}", MASK, MASK]


@pytest.mark.parametrize("count", range(90, 150, 7))
def test_a_tail_never_begins_inside_a_secret(tmp_path, count):
    (tmp_path / "log").write_text("x" * 10_000 + LONG + "y" * 100)
    piece = log_reading.read_redacted(LogFile(path=str(tmp_path / "log")), None, count, Secrets([LONG]))

    assert piece.data == ("x" * 100 + MASK + "y" * 100)[-count:].encode()
