# Prometheus rules for `--http`. They expect the scrape job to be named nccl-supervisor: see docs/monitoring.md.
groups:
  - name: nccl-supervisor
    rules:
      - alert: TrainingJobFailed
        expr: nccl_supervisor_state{state="failed"} == 1
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_name }} has failed. `supervisor incidents` says why."

      - alert: TrainingJobKeepsFailing
        expr: sum without (kind) (increase(nccl_supervisor_incidents_total{kind!~"straggler|slowdown"}[30m])) >= 3
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_name }} has had three or more faults in 30 minutes."

      # The job may train on, or resume from a checkpoint that holds the wrong numbers.
      - alert: TrainingJobHasBadNumbers
        expr: increase(nccl_supervisor_incidents_total{kind=~"divergence|numeric|mismatch"}[1h]) > 0
        labels: {severity: critical}
        annotations:
          summary: "Job {{ $labels.job_name }} has had a {{ $labels.kind }} incident. See `supervisor incidents`."

      - alert: TrainingJobHeldUp
        expr: >-
          nccl_supervisor_longest_wait_seconds > 300 and nccl_supervisor_hold_seconds == 0
          unless ignoring (condition) nccl_supervisor_condition{condition="stalled"} == 1
        labels: {severity: warning}
        annotations:
          summary: "Ranks of job {{ $labels.job_name }} have waited {{ $value | humanizeDuration }} for another."

      - alert: TrainingJobStalled
        expr: nccl_supervisor_condition{condition="stalled"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "Every rank of job {{ $labels.job_name }} is idle or blocked. `supervisor status` gives the line."

      # The conditions left out have an alert of their own, are meant, or say nothing of whether the job trains.
      - alert: TrainingJobNotTraining
        expr: >-
          nccl_supervisor_training == 0
          unless ignoring (condition)
          nccl_supervisor_condition{condition=~"succeeded|failed|stopped|held|quiet|stalled|unwatched|partly_unwatched"} == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} has not trained for 15 minutes. `supervisor status` says why."

      # A save or an evaluation on every rank is quiet too, so this waits longer.
      - alert: TrainingJobQuiet
        expr: nccl_supervisor_condition{condition="quiet"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} has issued no collective for 30 minutes. See `supervisor stacks`."

      - alert: TrainingRanksUnreachable
        expr: >-
          nccl_supervisor_ranks{state="unreachable"} > 0
          unless ignoring (state) nccl_supervisor_state{state=~"succeeded|failed|stopped"} == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The supervisor is out of touch with {{ $value }} ranks of job {{ $labels.job_name }}."

      - alert: TrainingJobPartlyUnwatched
        expr: >-
          nccl_supervisor_ranks_with_unwatched_groups > 0
          and ignoring (state) nccl_supervisor_state{state="running"} == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "A hang in job {{ $labels.job_name }} may go unseen. `supervisor status` says why."

      - alert: TrainingJobNotKeeping
        expr: nccl_supervisor_keeping_trouble == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} keeps no new steps in memory. `supervisor status` says why."

      - alert: TrainingJobNotWriting
        expr: nccl_supervisor_keep_dir_trouble == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} cannot write to its --keep-dir. `supervisor status` says why."

      - alert: TrainingJobOutOfRestarts
        expr: >-
          nccl_supervisor_restarts_used >= (nccl_supervisor_restarts_allowed > 0)
          and ignoring (state) nccl_supervisor_state{state="running"} == 1
        labels: {severity: warning}
        annotations:
          summary: "Job {{ $labels.job_name }} has used its last restart. The next fault ends it."

      - alert: TrainingSupervisorDown
        expr: up{job="nccl-supervisor"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The supervisor at {{ $labels.instance }} does not answer. Jobs train on, but none is restarted."
