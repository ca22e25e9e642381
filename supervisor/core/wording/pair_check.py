"""The words for the pair check: why it runs or does not, what it found, and its evidence."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from nccl_supervisor.proto.text import count_text, plain, seconds_text
from nccl_supervisor.proto.v1.pair_check_pb2 import InfinibandPort, PairResult
from nccl_supervisor.supervisor.core.diagnosis.pairs import FEWEST_NODES, Doubt
from nccl_supervisor.supervisor.core.wording.job_log import names_text

NO_ANSWER = "it did not answer in time"
OUT_OF_REACH = "it has left, or lost its connection to the supervisor"
NO_TIME = "no time was reported"
BACKEND_UNKNOWN = "no pair check: the job's backend is not known, since the evidence was lost with a supervisor"

KEPT = "It runs in the next attempt all the same, since no sound spare is there to take its place."
SWAPPED = "A spare takes its place. It is used again only as a last resort."
STAYS_A_SPARE = "It is a spare, and is used only as a last resort."
GONE = "It has gone since."

_MAX_LISTED = 3
_MAX_LOGGED = 8
_MAX_REASON = 200
_DOUBTS = {
    Doubt.ALL_PASSED: "every pair passed, so the fault has gone or does not show between two nodes",
    Doubt.ALL_FAILED: "every pair failed, so look at what the nodes share, such as a switch or a setting",
    Doubt.TOO_MANY_FAILED: "too many nodes did badly, so look at what they share, such as a switch",
    Doubt.SOME_NOT_TESTED: "not every pair could be tested",
    Doubt.NO_NODE_TWICE: "no node did badly twice while a partner of it did well without it",
    Doubt.NO_PAIRS: f"fewer than {FEWEST_NODES} nodes could take part",
}


class Finding(NamedTuple):
    """A bad node, and what becomes of it."""

    name: str
    partners: list[tuple[str, bool]]  # Each one's name, and whether the pair failed rather than was slow.
    fate: str


def too_few(able: int, too_old: Sequence[str]) -> str:
    text = f"no pair check: it takes {FEWEST_NODES} nodes to tell which end of a link is bad"
    return f"{text}, and only {able} can take part" + (_too_old(too_old) or ". A spare would count.")


def beginning(nodes: int, too_old: Sequence[str], *, nccl: bool) -> str:
    backend = "NCCL" if nccl else "Gloo"
    return f"pair check: testing {nodes} nodes in pairs on {backend}, to find a bad one{_too_old(too_old)}"


def under_way(round_number: int) -> str:
    step = f"round {round_number} of 2" if round_number else "loading torch"
    return f"testing the nodes in pairs, to find a bad one ({step})"


def dropped_out(name: str, why: str) -> str:
    return f"{plain(name)} could not take part: {short(why)}"


def left_out(nodes: Sequence[tuple[str, str]]) -> list[str]:
    return _first_few([dropped_out(name, why) for name, why in nodes], "could not take part")


def called_off(leaver: str) -> str:
    return f"the pair check is called off, since {plain(leaver)} must hand over its kept state before it leaves"


def nobody(doubt: Doubt, took_s: float) -> str:
    return f"the pair check took {seconds_text(took_s)} and names no node: {_DOUBTS[doubt]}"


def named(findings: Sequence[Finding], took_s: float) -> list[str]:
    head = f"the pair check took {seconds_text(took_s)} and names {names_text([each.name for each in findings])}"
    return [head, *_first_few(list(map(_finding, findings)), "did badly twice")]


def summary(before: str, names: Sequence[str]) -> str:
    return f"{before.removesuffix(', and no rank is to blame')}; the pair check names {names_text(names)}"


def hint(names: Sequence[str]) -> str:
    return f"Check the adapters, cables, switch ports and firewall of {names_text(names)}."


def for_the_log(lines: Sequence[str], results: Sequence[PairResult], ports: Sequence[InfinibandPort]) -> str:
    bad_pairs = [result_text(each) for each in results if each.outcome in (PairResult.FAILED, PairResult.SLOW)]
    bad_ports = [port_text(port) for port in ports if port.errors]
    return "\n  ".join([*lines, *bad_pairs[:_MAX_LOGGED], *bad_ports[:_MAX_LOGGED]])


def result_text(result: PairResult) -> str:
    """Such as "round 1, node-a and node-b: slow, 1,700 ms for an all-reduce"."""
    outcomes = {PairResult.PASSED: "passed", PairResult.SLOW: "slow", PairResult.FAILED: "failed"}
    timed = result.HasField("all_reduce_s")
    how = f", {result.all_reduce_s * 1000:,.1f} ms for an all-reduce" if timed else f": {result.reason}"
    return plain(
        f"round {result.round}, {' and '.join(result.nodes)}: {outcomes.get(result.outcome, 'not tested')}{how}"
    )


def port_text(port: InfinibandPort) -> str:
    """Such as "node-b mlx5_0:1 (ACTIVE, 400 Gb/sec): symbol_error 212 (40 during the check)"."""
    facts = ", ".join(filter(None, (port.state, port.rate)))
    errors = ", ".join(
        f"{each.name} {each.count:,}" + (f" ({each.rise:,} during the check)" if each.rise else "")
        for each in port.errors
    )
    return plain(f"{port.node} {port.name}{f' ({facts})' if facts else ''}: {errors or 'no errors'}")


def short(reason: str) -> str:
    return plain(reason[:_MAX_REASON]) + " ..." * (len(reason) > _MAX_REASON)


def _finding(finding: Finding) -> str:
    how = " and ".join(f"{'failed' if failed else 'was slow'} with {plain(name)}" for name, failed in finding.partners)
    return f"{plain(finding.name)} {how}. {finding.fate}"


def _first_few(lines: list[str], what_the_rest_did: str) -> list[str]:
    more = len(lines) - _MAX_LISTED
    return lines[:_MAX_LISTED] + ([f"{count_text(more, 'more node')} {what_the_rest_did}"] if more > 0 else [])


def _too_old(names: Sequence[str]) -> str:
    return f". Agents of an earlier release cannot take part: {names_text(names)}." if names else ""
