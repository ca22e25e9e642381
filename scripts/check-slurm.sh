#!/usr/bin/env bash
# Runs deploy/slurm/train.sbatch under a real Slurm of its own: one machine, which plays two nodes.
# Needs root, and Debian's slurmctld, slurmd, slurm-client, munge and iproute2.
set -euo pipefail
repository=$(cd "$(dirname "$0")/.." && pwd)
# shellcheck source=scripts/waiting.sh
. "$repository/scripts/waiting.sh"

if [ "${1:-}" != --inside ]; then
  [ "$(id -u)" = 0 ] || fail "slurmd needs root"
  for program in slurmctld slurmd sbatch munged ip; do
    command -v "$program" >/dev/null || fail "no $program. Install slurmctld, slurmd, slurm-client, munge and iproute2."
  done
  # Slurm listens on every interface, so it gets a network with loopback alone. Its processes end with this script.
  exec unshare --net --uts --pid --mount-proc --kill-child "$0" --inside
fi
hostname localhost
ip link set lo up
ip address add 127.0.0.2/8 dev lo # Slurm resolves no name on a machine whose only address is 127.0.0.1.

work=$(mktemp -d)
trap '[ $? = 0 ] || tail -n 30 "$work"/*.log "$work"/*/slurm-*.out; rm -rf "$work"' EXIT
chmod 755 "$work" # For munged, which insists that all users can reach its socket.
unset "${!SLURM_@}" "${!SBATCH_@}" "${!NCCL_SUPERVISOR_@}"
export PATH=$repository/.venv/bin:$PATH SLURM_CONF=$work/slurm.conf GLOO_SOCKET_IFNAME=lo CUDA_VISIBLE_DEVICES=
export XDG_CONFIG_HOME=$work NCCL_SUPERVISOR_STATE_DIR=$work NCCL_SUPERVISOR_RUNTIME_DIR=$work/run

cat >"$SLURM_CONF" <<CONF
ClusterName=check
SlurmctldHost=localhost
AuthInfo=socket=$work/munge.sock,cred_expire=5
StateSaveLocation=$work/state
SlurmdSpoolDir=$work/spool-%n
SlurmctldPidFile=$work/slurmctld.pid
SlurmdPidFile=$work/%n.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
DefMemPerCPU=100
MailProg=/bin/true
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
SchedulerParameters=sched_interval=1
NodeName=a NodeHostname=localhost Port=6820 RealMemory=1000
NodeName=b NodeHostname=localhost Port=6821 RealMemory=1000
PartitionName=low Nodes=ALL PriorityTier=1 Default=YES
PartitionName=graceful Nodes=ALL PriorityTier=1 GraceTime=60
PartitionName=high Nodes=ALL PriorityTier=2 PreemptMode=OFF
CONF
mungekey --create --keyfile="$work/munge.key"
munged --foreground --socket="$work/munge.sock" --key-file="$work/munge.key" --pid-file="$work/munge.pid" \
  --seed-file="$work/munge.seed" &>"$work/munge.log" &
wait_for munged test -S "$work/munge.sock"
slurmctld -D &>"$work/slurmctld.log" &
for node in a b; do slurmd -D -N "$node" &>"$work/slurmd-$node.log" & done
nodes_are_idle() { [ "$(sinfo --noheader --partition=low --format='%D %t')" = "2 idle" ]; }
wait_for "the nodes" nodes_are_idle

# submit NAME [SBATCH FLAGS]: sets $job, and enters a folder of its own.
submit() {
  mkdir "$work/$1" && cd "$work/$1"
  job=$(sbatch --parsable --nodes=2 "${@:2}" "$repository/deploy/slurm/train.sbatch" \
    "$repository/tests/scripts/${script:-preemptible.py}" - gloo)
}
logged() { grep -q "$1" "slurm-$job.out"; }
shows() { [[ $(scontrol --oneliner show job "$job") =~ $1 ]]; }
preempt() { sbatch --quiet --partition=high --nodes=2 --exclusive --output=/dev/null --wrap=true; }

expect_to_resume() {
  wait_for "the requeue" shows 'JobState=PENDING.* Restarts=1 '
  [ -s checkpoint ] || fail "the workers had no time to save"
  grep -q '"state": "stopped"' "slurm-$job.0.json" || fail "the report does not say stopped"
  grep -q '"incidents": \[\]' "slurm-$job.0.json" || fail "the stop was taken for a fault"
  touch finish
  # It starts by itself after cred_expire. Any sooner, slurmd may take it for the run that it has just killed.
  scontrol update JobId="$job" TimeLimit=60
  wait_for "the job's end" shows 'JobState=COMPLETED.* Restarts=1 .* ExitCode=0:0 .* PreemptTime=None'
  logged "training from step $(cat checkpoint)$" || fail "the job did not resume"
  grep saved "slurm-$job.out"
}

for partition in low graceful; do
  submit "$partition" --partition="$partition"
  wait_for training logged "training from step 0"
  preempt
  expect_to_resume
  echo "ok: preempted in the partition $partition, the job saves, is requeued and resumes"
done

submit time-limit
wait_for training logged "training from step 0"
scontrol update JobId="$job" TimeLimit=3 # So Slurm's warning is due.
expect_to_resume
echo "ok: near its time limit, the job saves, is requeued and resumes"

# status FIELD: that of the running job's report.
status() { supervisor status --json "$job" 2>/dev/null | grep -m1 -oP "\"$1\": \"?\K[0-9]+"; }

script=counting.py submit keeping
wait_for "a kept step" status kept_step
known=$(status kept_step)
preempt
wait_for "the requeue" shows 'JobState=PENDING.* Restarts=1 '
touch finish
wait_for "the job's end" shows 'JobState=COMPLETED.* Restarts=1 .* ExitCode=0:0'
resumed=$(grep -m1 -oP 'begins at step \K[0-9]+(?=, restored: True, right: True)' "slurm-$job.out") || resumed=0
[ "$resumed" -ge "$known" ] || fail "the job did not resume from --keep-dir"
echo "ok: a preempted script that only calls keep() resumes from --keep-dir, at step $resumed"

SPARES=1 script=counting.py submit spare
wait_for "a kept step" status kept_step
wait_for "the spare" logged "waits as a spare"
# Both nodes have this machine's name, so the refusal lists their ids.
supervisor drain "$({ supervisor drain localhost "$job" 2>&1 || true; } | grep -oP 'localhost/\w+(?= \(node rank)')" "$job"
wait_for "the move" logged "resumed at step .* from memory, rank 0 from localhost; no step lost"
touch finish
wait_for "the job's end" shows 'JobState=COMPLETED.* Restarts=0 .* ExitCode=0:0'
echo "ok: a node is drained, and the spare takes its ranks"

submit cancelled
wait_for training logged "training from step 0"
[ "$(sinfo --noheader --partition=low --Format=AllocMem | xargs)" = 1000 ] || fail "the job has only part of the memory"
echo "ok: the job has all the memory of its nodes"
scancel "$job"
wait_for "the job's end" shows 'JobState=CANCELLED.* Restarts=0 '
[ -s checkpoint ] || fail "the workers had no time to save"
echo "ok: a cancelled job saves, and is not requeued"

submit stopped
wait_for training logged "training from step 0"
supervisor stop "$job"
wait_for "the job's end" shows 'JobState=FAILED.* Restarts=0 .* ExitCode=143:0'
echo "ok: a job that an operator stops is not requeued"

echo lost >"$work/gpu-fault"
CUDA_VISIBLE_DEVICES=0,1 PYTHONPATH=$repository/tests/scripts/fake_nvml:${PYTHONPATH:-} submit unfit --chdir="$work"
wait_for "the job's end" shows 'JobState=FAILED.* Restarts=0 .* ExitCode=75:0'
echo "ok: on unfit nodes the job exits with 75"
