#!/bin/bash
# Trains under the supervisor, and goes on after a preemption or the time limit. See docs/slurm.md.
#
#   sbatch --nodes=4 --gpus-per-node=8 train.sbatch --nproc-per-node=gpu train.py --epochs 10
#   SPARES=1 sbatch --nodes=5 --no-kill ...    trains on four nodes, and keeps the fifth as a spare
#
#SBATCH --job-name=train
#SBATCH --ntasks-per-node=1
#SBATCH --exclusive
# All of each node's memory, which --exclusive does not include.
#SBATCH --mem=0
#SBATCH --time=04:00:00
#SBATCH --signal=B:USR1@180
#SBATCH --requeue
#SBATCH --open-mode=append
set -u

# The time limit is near. Stop the step, which lets the workers save.
out_of_time=false
trap 'out_of_time=true; scancel --signal=TERM "$SLURM_JOB_ID"' USR1
# Preempted or cancelled. Slurm signals the step itself, and would kill it at once if this script ended.
trap : TERM

address=$(hostname):$((20000 + SLURM_JOB_ID % 10000))
report=slurm-$SLURM_JOB_ID.${SLURM_RESTART_COUNT:-0}.json
spares=${SPARES:-0}
when_a_node_exits=(--wait=60) # It will not be replaced, so the others need not wait for it.
if [[ $spares != 0 ]]; then
  when_a_node_exits=(--wait=0 --kill-on-bad-exit=0 --no-kill)
  export NCCL_SUPERVISOR_SUPERVISOR=$address # Or with --nnodes=1, each node would train alone.
fi

# This script runs on the job's first node, which therefore hosts the supervisor.
# --shutdown-timeout: within Slurm's KillWait, which is 30 s by default.
# --keep-dir: a requeued job keeps its id, and so resumes there if its script calls keep().
srun "${when_a_node_exits[@]}" supervisor run \
  --nnodes=$((SLURM_JOB_NUM_NODES - spares)) \
  --rdzv-backend=c10d \
  --rdzv-endpoint="$address" \
  --rdzv-id="$SLURM_JOB_ID" \
  --max-restarts=3 \
  --shutdown-timeout=25 \
  --keep-dir="slurm-$SLURM_JOB_ID.kept" \
  --report="$report" \
  "$@" &
step=$!

# A trap cuts `wait` short. Once the step has ended, one more gives its own status.
while kill -0 "$step" 2>/dev/null; do wait "$step"; done
wait "$step"
status=$?
# srun gives the worst status of any node, even of one that a spare has replaced.
grep -qs '^ "state": "succeeded"' "$report" && status=0

# Slurm requeues a job that it has preempted, but may not if the job ends by itself within the GraceTime.
# One that is no longer RUNNING has been requeued already, or cancelled.
job=$(SLURM_TIME_FORMAT=standard scontrol --oneliner show job "$SLURM_JOB_ID")
if [[ $status != 0 && $job == *" JobState=RUNNING "* ]] &&
  [[ $out_of_time == true || $job == *" PreemptTime="[0-9]* ]]; then
  echo "requeueing job $SLURM_JOB_ID" >&2
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
