"""Helpers for jobs of several launchers."""

from support.sandbox import SCRIPTS

TRAINING = [SCRIPTS / "resumable.py", "-", "gloo"]


def wait_until_training(nodes, attempt=0):
    for node in nodes:
        node.wait_for_output("training as", attempt + 1)


def finish_with_the_right_weights(sandbox, nodes, spares=()):
    (sandbox.folder / "finish").touch()
    for node in nodes:
        assert "weights right: True" in node.finish().stdout, node.log
    for spare in spares:
        spare.finish()


def verdicts(node):
    return [(incident["kind"], incident["ranks"]) for incident in node.acted_on]


def rank_of(node):
    return int(node.stdout.rsplit("training as rank ", 1)[1].split()[0])
