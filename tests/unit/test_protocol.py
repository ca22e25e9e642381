"""Workers and agents of different releases. The rules are at the top of ncclext/shared/messages.py.

For each released commit, released/COMMIT.json lists what it knows, as `support.protocol.known` gives it.
released/COMMIT.jsonl has one line of each form that its workers and its sidecar sent in two failing Gloo jobs.
Commit 3d9a976 has no files of its own, since its messages.py and observation.proto are those of d550edb.
"""

import asyncio
import json
import socket
import sys
import tempfile
from pathlib import Path

import pytest

from nccl_supervisor.agent.external.arrivals import Arrivals
from nccl_supervisor.agent.keeping.link import KeepLink
from nccl_supervisor.agent.keeping.memory import KeptMemory
from nccl_supervisor.agent.launched.environment import BOOT_FOLDER
from nccl_supervisor.agent.probes.oom import OomDetector
from nccl_supervisor.agent.runtime.clock import Clock
from nccl_supervisor.agent.workers.rank import Rank
from nccl_supervisor.ncclext.runtime.channel import Channel
from nccl_supervisor.ncclext.shared import messages, versions
from nccl_supervisor.proto.v1 import observation_pb2
from nccl_supervisor.proto.v1.observation_pb2 import BlindSpot, Heartbeat, Look
from support import protocol
from support.sandbox import DEADLINE_S

RELEASED = Path(__file__).parent / "released"
RELEASES = sorted(path.stem for path in RELEASED.glob("*.json"))
TODAY = protocol.known(messages, observation_pb2)
NEWER = messages.VERSION + 1
FACTS = {"key": 7, "world_size": 2, "store_port": 1, "restarts": 0, "max_restarts": 0, "witness": 0, "identity": ""}
HELLO = {"purpose": "messages", "rank": 0, "pid": 1, "attempt": None, "escorted": FACTS}
SPOT = {"cause": "RECORDER_OFF", "detail": "TORCH_FR_BUFFER_SIZE", "backend": "gloo", "groups": ["0"], "on_gpu": False}


def known_to(release):
    return json.loads((RELEASED / f"{release}.json").read_text())


OF_VERSION_1 = [release for release in RELEASES if known_to(release)["version"] == 1]


def recorded(release, sender):
    records = map(json.loads, (RELEASED / f"{release}.jsonl").read_text().splitlines())
    return [record["line"] for record in records if record["from"] == sender]


def leaves(value, path="worker"):
    if isinstance(value, dict):
        return [leaf for name, field in value.items() for leaf in leaves(field, f"{path}.{name}")]
    if isinstance(value, list):
        return [leaf for each in value for leaf in leaves(each, path)]
    return [] if value is None else [(path, value)]


def can_read(known, path, value):
    """As an agent of version 1 does. It passes over a key of the message itself."""
    part = ".".join(path.split(".")[:2])
    if not any(key == part or key.startswith(f"{part}.") for key in known["keys"]):
        return True
    return path in known["keys"] and value in known["enums"].get(path, [value])


def with_more(value):
    """As a later release might send it."""
    if isinstance(value, list):
        return list(map(with_more, value))
    if isinstance(value, dict):
        return {name: with_more(field) for name, field in value.items()} | {"added_later": {"count": [1]}}
    return value


def message_with(path, value):
    for name in reversed(path.split(".")[1:]):
        value = {name: value}
    return value


@pytest.fixture
def path():
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # tmp_path is too long for a socket.
        yield f"{folder}/s"


class Agent:
    """Today's listener and ranks, as a sidecar has them, with what they have said to the user."""

    def __init__(self, path):
        self.said, self.ranks, self._path, self._clock = [], [], path, Clock()
        self.arrivals = Arrivals(Path(path), self._make_rank, lambda: None, self)
        self.arrivals.listener.listen()

    def say_once(self, text):
        if text not in self.said and "cannot see the workers' processes" not in text:
            self.said.append(text)

    async def hear(self, *lines):
        """One connection. Returns the answers, once the agent has read all."""
        reader, writer = await asyncio.open_unix_connection(self._path)
        writer.writelines(json.dumps(line).encode() + b"\n" for line in lines)
        writer.write_eof()
        answers = await asyncio.wait_for(reader.read(), DEADLINE_S)
        writer.close()
        return list(map(json.loads, answers.splitlines()))

    def _make_rank(self, number, spawn):
        def make_link(rank, on_news):
            return KeepLink(rank, KeptMemory(None), self._clock, on_news)

        self.ranks.append(Rank(number, spawn, self._clock, OomDetector(), lambda _: None, self.say_once, make_link))
        return self.ranks[-1]


def after(path, *connections):
    """The agent, and its answers on each connection."""

    async def play():
        agent = Agent(path)
        return agent, [await agent.hear(*lines) for lines in connections]

    return asyncio.run(play())


# The rules


@pytest.mark.parametrize("release", RELEASES)
def test_nothing_released_is_removed_renamed_or_of_another_type(release):
    known = known_to(release)

    assert messages.OLDEST_VERSION <= known["version"] <= messages.VERSION
    assert known["constants"].items() <= TODAY["constants"].items()
    assert known["keys"].items() <= TODAY["keys"].items()
    assert {path: TODAY["enums"][path][: len(names)] for path, names in known["enums"].items()} == known["enums"]
    assert {hello["purpose"] for hello in recorded(release, "hello")} <= set(messages.PURPOSES)


@pytest.mark.parametrize("release", OF_VERSION_1)
def test_an_agent_of_version_1_gets_all_that_it_knows_and_nothing_that_it_cannot_read(release):
    known = known_to(release)
    for path in (path for path in TODAY["keys"] if path.split(".")[1] in protocol.OBSERVATIONS and "worker." in path):
        for value in [*TODAY["enums"][path], "ADDED_LATER"] if path in TODAY["enums"] else ["text"]:
            message = message_with(path, value)
            if "blind_spots" in message:
                message["blind_spots"] = [SPOT | message["blind_spots"]]
            sent = leaves(versions.for_version_1(with_more(message)))

            assert [leaf for leaf in sent if not can_read(known, *leaf)] == []
            assert (path, value) in sent or not (path in known["keys"] and can_read(known, path, value))


# Today's agent


@pytest.mark.parametrize("release", RELEASES)
def test_the_agent_reads_a_released_worker(path, release):
    hello = next(each for each in recorded(release, "hello") if each["purpose"] == "messages")
    hello["escorted"]["identity"] = ""  # Its pid means nothing here.
    lines, [report] = (
        recorded(release, "worker"),
        [each for each in recorded(release, "exit_report") if "status" in each],
    )
    agent, answers = after(path, [hello, *lines], [hello | {"purpose": "witness"}, report])

    [rank], looks = agent.ranks, [line["look"] for line in lines if "look" in line]
    assert (agent.said, answers[1]) == ([], [{"leave_with": report["status"]}])
    assert answers[0] == ([{"version": hello["version"]}] if "version" in hello else [])
    assert (rank.worker.look, rank.worker.abortable, rank.tree.status) == (Look(**looks[-1]), False, report["status"])


def test_the_agent_reads_past_what_a_newer_worker_adds(path):
    look = max(
        (line["look"] for line in recorded(RELEASES[0], "worker") if "look" in line), key=lambda look: len(str(look))
    )
    message = {"heartbeat": {"phase": "ADDED_LATER", "collectives": 3}, "look": look, "blind_spots": [SPOT]}
    hello = with_more(HELLO) | {"version": NEWER, "oldest_version": 1}
    agent, answers = after(path, [hello, with_more(message)], [hello | {"purpose": "added_later"}])

    worker = agent.ranks[0].worker
    assert (agent.said, answers) == ([], [[{"version": messages.VERSION}], []])
    assert (worker.heartbeat, worker.look) == (Heartbeat(collectives=3), Look(**look))
    assert worker.blind_spots == [BlindSpot(**SPOT)]


def test_only_a_connection_for_messages_gets_the_version(path):
    hello = HELLO | {"version": messages.VERSION}
    _, answers = after(path, [hello | {"purpose": "dumps"}], [hello | {"purpose": "witness"}, {"status": 3}])

    assert answers == [[], [{"leave_with": 3}]]


@pytest.mark.parametrize(
    ("spoken", "words"),
    [
        ({"version": NEWER}, f"speaks version {NEWER} of the worker protocol, and this agent speaks versions 1 to"),
        ({"version": 99, "oldest_version": NEWER}, f"speaks versions {NEWER} to 99 of the worker protocol"),
        ({"version": 0}, "speaks version 0 of the worker protocol"),
        ({"version": "2\n"}, "its version is not a whole number"),
        ({"escorted": {}}, "whose greeting we cannot read"),
    ],
)
def test_a_worker_that_cannot_be_served_is_named_in_one_line(path, spoken, words):
    hellos = [HELLO | spoken | {"rank": rank, "purpose": purpose} for rank in (0, 1) for purpose in messages.PURPOSES]
    agent, answers = after(path, [], *([hello] for hello in hellos))

    [line] = agent.said
    assert words in line
    assert (agent.ranks, any(answers)) == ([], False)


def test_a_refused_worker_is_not_resumed_from_a_newer_sidecars_state(path):
    async def resume():
        Agent(path).arrivals.expect(HELLO | {"version": NEWER})

    with pytest.raises(ValueError, match="worker protocol"):
        asyncio.run(resume())


def test_a_known_field_of_the_wrong_type_is_said(path):
    agent, _ = after(path, [HELLO, {"heartbeat": {"progress": "far", "added_later": 1}}])

    [line] = agent.said
    assert "no longer watched" in line


def test_a_blind_spot_is_a_warning_only_to_an_agent_that_may_not_know_them(path):
    message = versions.for_version_1({"blind_spots": [SPOT]})
    agent, _ = after(path, [HELLO, message, {"warning": "of another kind"}])

    assert "(recorder off: gloo: TORCH_FR_BUFFER_SIZE)" in message["warning"]
    assert (agent.said, agent.ranks[0].worker.blind_spots) == (["of another kind"], [BlindSpot(**SPOT)])
    assert versions.for_version_1({"blind_spots": []}) == {"blind_spots": []}


# Today's worker


@pytest.fixture
def accept(path):
    """Plays an agent. Gives the next connection for messages as a file, with its `Hello`."""

    def accept():
        while True:
            with listener.accept()[0] as connection:
                connection.settimeout(DEADLINE_S)
                files.append(file := connection.makefile("rwb", buffering=0))
            if (hello := json.loads(file.readline()))["purpose"] == "messages":
                return file, hello

    files = []
    with socket.create_server(path, family=socket.AF_UNIX) as listener:
        listener.settimeout(DEADLINE_S)
        yield accept
    for file in files:
        file.close()


def test_a_worker_speaks_version_1_to_each_agent_until_that_has_answered(path, accept):
    channel, message = Channel(path), {"heartbeat": {"progress": 1, "added_later": 2}}
    for _ in range(2):
        channel.connect(HELLO)
        agent, hello = accept()
        assert versions.agree(hello) == messages.VERSION
        channel.send(message)
        assert json.loads(agent.readline()) == {"heartbeat": {"progress": 1}}

        agent.write(b'{"version": 2}\n')
        channel.receive(DEADLINE_S)
        channel.send(message)
        assert json.loads(agent.readline()) == message
        channel.disconnect()
    channel.close()


@pytest.mark.parametrize("release", OF_VERSION_1)
def test_a_real_worker_obeys_a_released_agent(sandbox, path, accept, release):
    env = {"RANK": "0", "WORLD_SIZE": "1", "NCCL_SUPERVISOR_ATTEMPT": "0", "NCCL_SUPERVISOR_SOCKET": path}
    sandbox.spawn(sys.executable, "-c", "import time; time.sleep(3600)", env=env | {"PYTHONPATH": str(BOOT_FOLDER)})
    orders = [order for order in recorded(release, "agent") if "leave_with" not in order]
    agent, _ = accept()
    agent.write("".join(f"{json.dumps(order)}\n" for order in [{"added_later": 1}, *orders]).encode())
    lines = []
    while not lines or "fenced" not in lines[-1]:
        lines.append(json.loads(agent.readline()))

    assert [line["look"]["id"] for line in lines if "look" in line] == [o["look"]["id"] for o in orders if "look" in o]
    assert [leaf for leaf in leaves(lines) if not can_read(known_to(release), *leaf)] == []
