"""The checks for faults that make no noise, on simulated time."""

import random
import struct

import pytest

from nccl_supervisor.proto.transport import MAX_UNSENT_READS
from nccl_supervisor.proto.v1.checks_pb2 import Digest, GpuClock, ParameterSum, RankChecks
from nccl_supervisor.proto.v1.keeping_pb2 import NotFinite
from nccl_supervisor.proto.v1.observation_pb2 import Group, Heartbeat
from nccl_supervisor.proto.v1.report_pb2 import Incident
from nccl_supervisor.supervisor.core.checks import not_finite
from nccl_supervisor.supervisor.core.checks.digests import DigestComparison
from nccl_supervisor.supervisor.core.checks.slowdown import SlowdownWatch
from support.cluster import named, outcome
from support.keeping_cluster import KeepingCluster

# Digests


def digest(first, values, ranks=4, marks=(), **group):
    named_group = Group(**{"backend": "nccl", "name": "0", "members": [{"stop": ranks, "step": 1}]} | group)
    packed = struct.pack(f"<{len(values)}H", *values)
    return Digest(
        group=named_group, first_seq=first, values=packed, marks=[{"seq": a, "snapshot": b} for a, b in marks]
    )


@pytest.mark.parametrize("seed", range(40))
def test_ranks_that_read_at_their_own_moments_clash_exactly_where_one_of_them_differs(seed):
    rng, comparison = random.Random(seed), DigestComparison(4)
    usual = [rng.randint(1, 9) for _ in range(400)]
    wrong_at, culprit = rng.randrange(300) if seed % 4 else None, rng.randrange(4)
    done = [0] * 4
    for read in range(1, 9):
        for rank in rng.sample(range(4), 4):
            if rank == 3 and read % 2:  # It reads half as often.
                continue
            end = read * 45 + rng.randint(-9, 9)
            # What a rank does not know of a collective is no difference.
            own = [0 if rng.random() < 0.1 and seq != wrong_at else usual[seq] for seq in range(done[rank], end)]
            if rank == culprit and wrong_at in range(done[rank], end):
                own[wrong_at - done[rank]] = 77
            comparison.add(rank, digest(done[rank] + 1, own), 0)
            done[rank] = end

    if wrong_at is None:
        assert comparison.clash is None
    else:
        assert (comparison.clash.seq, comparison.clash.sides[1]) == (wrong_at + 1, [culprit])


@pytest.mark.parametrize("culprit", range(4))
def test_the_reads_of_an_outage_are_compared_though_they_come_rank_by_rank(culprit):
    comparison = DigestComparison(4)
    for rank in range(4):
        for seq in range(1, MAX_UNSENT_READS + 2):  # One more comes before the next node has reconnected.
            comparison.add(rank, digest(seq, [6 if (rank, seq) == (culprit, 1) else 5]), 0)

    assert comparison.clash.seq == 1
    assert comparison.clash.sides == [[rank for rank in range(4) if rank != culprit], [culprit]]


@pytest.mark.parametrize("other", [{"name": "1"}, {"creation": 2}, {"backend": "gloo"}, {"ranks": 3}])
def test_another_group_is_not_compared(other):
    comparison = DigestComparison(4)
    comparison.add(0, digest(1, [5]), 0)
    comparison.add(1, digest(1, [6], **other), 0)
    assert comparison.clash is None

    comparison.add(2, digest(1, [6]), 0)
    assert comparison.clash.sides == [[0], [2]]


def cluster(**settings):
    job = KeepingCluster(ranks=3, nodes=3, **settings)
    return job.run(60, until=lambda: job.step >= 10)


def send_wrong_digests(job, clean_snapshot):
    for rank, letter in enumerate("abc"):
        own = digest(1, [5, 9 if rank == 1 else 5, 5], ranks=3, marks=[(0, clean_snapshot), (3, 1 << 60)])
        job[letter].checks.append(RankChecks(rank=rank, digests=[own]))
        job[letter].report()


def newest(job):
    return job["a"].rooms[0][-1]


def test_a_wrong_collective_ends_the_attempt_and_only_a_step_from_before_it_is_resumed():
    job = cluster(keep_every_s=4)
    job.run(30, until=lambda: job.folder.steps).run(1)
    clean, [written] = newest(job), job.folder.steps
    job.run(30, until=lambda: len(job.folder.steps) == 2)
    send_wrong_digests(job, clean.id)
    incident = job.run_to_incident(within_s=5)

    assert (named(incident), incident.action) == (("mismatch", [1]), Incident.RESTART)
    assert incident.summary.startswith("rank 1 on node-b called another collective than ranks 0, 2 as #2 of")
    assert job.resumption(1).startswith(f"at step {written} from --keep-dir, since it may have been computed from a")
    assert [job.folder.manifests[each] > written for each in job.folder.retired] == [True]


def test_one_that_is_found_only_as_a_crash_ends_the_attempt_spoils_the_kept_state_all_the_same():
    job = cluster()
    job.command("RESTART")
    send_wrong_digests(job, 0)

    assert "not from memory, since it may have been computed from a wrong collective" in job.resumption(1)
    assert [(named(each), each.action) for each in job.incidents] == [(("mismatch", [1]), Incident.NONE)]


@pytest.mark.parametrize("why", ["flag", "graphs"])
def test_it_is_only_reported_at_the_users_word_or_without_proof(why):
    job = cluster(on_wrong_collective="REPORT" if why == "flag" else "DEFAULT")
    job["b"].answer = {"may_be_misnumbered": why == "graphs"}
    send_wrong_digests(job, 0)

    assert job.run_to_incident(within_s=5).action == Incident.NONE
    send_wrong_digests(job.run(5), 0)
    assert len(job.run(5).incidents) == 1
    assert "from memory;" in job.command("RESTART").resumption(1)


# Replicas


def drifting(bad_steps, **settings):
    """Rank 1 differs from the step that `bad_steps` gives for each attempt."""
    job = KeepingCluster(ranks=3, nodes=3, **settings)
    job.replica_sum = lambda rank, step, attempt: int(rank == 1 and step >= bad_steps.get(attempt, 1 << 30))
    for rank, letter in enumerate("abc"):
        sums = [ParameterSum(replicas=7, name=name, sum=int(rank == 1 and name != "a")) for name in "abc"]
        job[letter].answer = {"parameters": sums}
    return job


def test_a_drift_is_reported_once_with_its_steps_and_parameter_and_steps_are_still_kept():
    job = drifting({0: 12})
    incident = job.run_to_incident(within_s=12)
    numbers = incident.bad_numbers

    assert (named(incident), incident.action) == (("divergence", [1]), Incident.NONE)
    assert numbers.clean_step < 12 <= numbers.bad_step <= 13 and numbers.parameter == "b"
    assert "2 of 3 parameters had come to differ by then" in incident.details
    assert len(job.run(20).incidents) == 1 and job.report.keeping.kept_step > 40


def test_a_restart_goes_back_to_the_last_step_whose_replicas_were_the_same():
    job = drifting({0: 12, 1: 30}, on_bad_numbers="RESTART")

    assert job.resumption(1).startswith(f"at step {job.incidents[0].bad_numbers.clean_step} from memory")
    assert 25 <= int(job.resumption(2).split()[2]) < 30
    assert [each.action for each in job.incidents] == [Incident.RESTART] * 2


@pytest.mark.parametrize(
    ("response", "results"), [("RESTART", [Incident.RECOVERED, Incident.BAD_AGAIN]), ("FAIL", [Incident.TOLD_TO_FAIL])]
)
def test_a_job_fails_for_the_same_step_or_at_once_and_leaves_its_last_good_step_behind(response, results):
    job = drifting({0: 12, 1: 12}, on_bad_numbers=response, keep_every_s=600)

    assert outcome(job.run_to_end()) == ("failed", len(results) - 1, 1)
    assert [each.result for each in job.incidents] == results
    assert job.folder.steps == [job.incidents[-1].bad_numbers.clean_step]


def test_ranks_that_do_not_answer_cost_only_the_parameters_name():
    job = drifting({0: 12})
    job["b"].answer = None

    assert named(incident := job.run_to_incident(within_s=15)) == ("divergence", [1])
    assert incident.bad_numbers.parameter == ""


# Numbers that are not finite


def bad(step=20, loss=(0, 0), name="w"):
    return NotFinite(step=step, name=name, first_loss_step=loss[0], last_loss_step=loss[1])


@pytest.mark.parametrize(
    ("findings", "ranks", "clean_step", "bad_step"),
    [
        ({0: bad(loss=(19, 20)), 1: bad(loss=(18, 20)), 2: bad(loss=(19, 20))}, [1], 17, 18),
        # Rank 0's was a step that its GradScaler skipped.
        ({0: bad(loss=(17, 17)), 1: bad(), 2: bad(loss=(20, 20))}, [2], 19, 20),
        ({0: bad(), 1: bad(), 2: bad()}, [], 16, 20),
        ({0: bad(24), 1: bad(), 2: bad(24)}, [1], 16, 20),
        (dict.fromkeys(range(3), bad(loss=(18, 20))), [], 17, 18),
        ({2: bad(70, (21, 70), "")}, [2], 20, 21),
    ],
)
def test_the_rank_that_went_bad_first_is_named_if_the_evidence_shows_one(findings, ranks, clean_step, bad_step):
    verdict = not_finite.verdict(findings, 3, 16)

    assert (verdict.ranks, verdict.reason.clean_step, verdict.reason.bad_step) == (ranks, clean_step, bad_step)


def test_the_verdict_waits_a_moment_for_the_other_ranks_findings():
    job = cluster()
    job["a"].said[0].not_finite.MergeFrom(bad(loss=(19, 20)))
    job.run(1)["c"].said[2].not_finite.MergeFrom(bad(loss=(18, 20)))

    assert named(incident := job.run_to_incident(within_s=3)) == ("numeric", [2])
    assert incident.summary == "the loss of rank 2 on node-c became NaN or infinite in step 18, and so had w by step 20"


# Slowdowns


def slowdowns(own_s, seconds=200, ranks=4, seed=0):
    """`own_s(rank, step)` is a rank's own part of a step. Each second, ten polls sample who waits."""
    rng, watch, found, now, times = random.Random(seed), SlowdownWatch(), [], 0.0, []
    beats, next_poll_at, next_sample_at = [Heartbeat() for _ in range(ranks)], 0.0, 1.0
    while now < seconds:
        own = [own_s(rank, len(times)) for rank in range(ranks)]
        times.append(step_s := max(own) * 1.1)
        while next_poll_at < now + step_s:
            moment, next_poll_at = rng.random() * step_s, next_poll_at + 0.1
            for beat, busy_s in zip(beats, own, strict=True):
                beat.watched_s += 0.1
                beat.in_collective_s += 0.1 * (moment > busy_s)
        now += step_s
        if now >= next_sample_at:
            for beat in beats:
                beat.usual_step_s = sorted(times[-31:])[len(times[-31:]) // 2]
            next_sample_at = now + 1
            if slowed := watch.add(len(times), beats, now):
                found.append((now, len(times), slowed))
    return found, times


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize(("step_s", "ranks"), [(0.02, 2), (0.1, 8), (0.3, 2), (2.0, 4)])
def test_a_rank_that_becomes_late_is_named_once_within_30_s_or_100_steps(step_s, ranks, seed):
    began = round(max(40, 10 / step_s))
    found, times = slowdowns(lambda rank, step: step_s * (1.45 if rank == 1 and step >= began else 1), 500, ranks, seed)

    [(at, step, slowed)] = found
    assert slowed.late == [1] and slowed.slow_s / slowed.usual_s == pytest.approx(1.45)
    assert at - sum(times[:began]) <= 30 or step - began <= 100


@pytest.mark.parametrize("every", [3, 20, 41, 500])
def test_an_evaluation_on_one_rank_is_no_slowdown(every):
    assert slowdowns(lambda rank, step: 0.1 + 20 * (rank == 0 and step % every == every - 1), 2000)[0] == []


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("length", [lambda step: 1 + step / 200, lambda step: 2 ** min(step // 300, 3)])
def test_longer_sequences_blame_nobody_though_one_rank_always_has_more_to_do(length, seed):
    found, _ = slowdowns(lambda rank, step: 0.1 * length(step) + 0.03 * (rank == 0), 400, seed=seed)

    assert found and not any(slowed.late for _, _, slowed in found)


def test_a_job_that_slows_down_further_while_it_is_judged_is_judged_again():
    found, _ = slowdowns(lambda _, step: 0.01 if step < 3000 else 0.02 if step < 3500 else 0.04, 120)

    assert [round(slowed.slow_s / slowed.usual_s) for _, _, slowed in found] == [2, 2]


@pytest.mark.parametrize(("reasons", "ranks"), [(0x44, [1]), (0x4, None)])
def test_if_no_rank_is_late_a_throttled_gpu_is_named_and_otherwise_only_the_log_tells(reasons, ranks):
    job = cluster(facts={"heartbeat": {"usual_step_s": 0.5}}).run(20)
    job["b"].answer = {"gpus": [GpuClock(index=3, mhz=600, most_mhz=1980, throttle_reasons=reasons)]}
    job.world.facts["heartbeat"]["usual_step_s"] = 0.75
    job.run(60)

    if ranks:
        [incident] = job.incidents
        assert named(incident) == ("slowdown", ranks) and incident.summary.startswith("steps have taken 50% longer")
        assert (
            "GPU 3 of rank 1 runs at 600 of 1,980 MHz, and is throttled by its power cap and heat"
            in incident.details[0]
        )
    else:
        assert job.incidents == [] and sum("steps have taken 50% longer" in line for line in job.log) == 1
