# For `promtool test rules`. Each alert has a job that sets it off, and a lookalike that must not.
rule_files: [../../deploy/alerts.yaml]
tests:
  - interval: 1m
    input_series:
      - {series: 'nccl_supervisor_state{job_name="dead",state="failed"}', values: 1x30}
      - {series: 'nccl_supervisor_state{job_name="fine",state="failed"}', values: 0x30}
      - {series: 'nccl_supervisor_state{job_name="cut-off",state="running"}', values: 1x30}
      - {series: 'nccl_supervisor_state{job_name="slow",state="failed"}', values: 0x30}
      - {series: 'nccl_supervisor_condition{job_name="dead",condition="failed"}', values: 1x30}
      - {series: 'nccl_supervisor_condition{job_name="slow",condition="failed"}', values: 0x30}
      - {series: 'nccl_supervisor_condition{job_name="slow",condition="starting"}', values: 1x10 0x20}
      - {series: 'nccl_supervisor_condition{job_name="slow",condition="in_trouble"}', values: 0x10 1x20}
      - {series: 'nccl_supervisor_condition{job_name="held",condition="held"}', values: 1x30}
      - {series: 'nccl_supervisor_condition{job_name="saving",condition="quiet"}', values: 1x25 0x5}
      - {series: 'nccl_supervisor_condition{job_name="blocked",condition="quiet"}', values: 1x35}
      - {series: 'nccl_supervisor_condition{job_name="no-storage",condition="stalled"}', values: 0x15 1x15}
      - {series: 'nccl_supervisor_condition{job_name="hiccup",condition="stalled"}', values: 0x19 1 0x10}
      - {series: 'nccl_supervisor_training{job_name="held"}', values: 0x30}
      - {series: 'nccl_supervisor_training{job_name="saving"}', values: 0x25 1x5}
      - {series: 'nccl_supervisor_training{job_name="dead"}', values: 0x30}
      - {series: 'nccl_supervisor_training{job_name="fine"}', values: 0x10 1x20}
      - {series: 'nccl_supervisor_training{job_name="slow"}', values: 0x30}
      - {series: 'nccl_supervisor_ranks{job_name="dead",state="unreachable"}', values: 8x30}
      - {series: 'nccl_supervisor_ranks{job_name="fine",state="unreachable"}', values: 0x18 8 8}
      - {series: 'nccl_supervisor_ranks{job_name="cut-off",state="unreachable"}', values: 16x30}
      - {series: 'up{job="nccl-supervisor",instance="head:8080"}', values: 0x30}
      - {series: 'up{job="other",instance="head:9100"}', values: 0x30}
    alert_rule_test:
      - alertname: TrainingJobFailed
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job_name: dead, state: failed, severity: critical}
            exp_annotations: {summary: "Job dead has failed. `supervisor incidents` says why."}
      - alertname: TrainingJobNotTraining
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job_name: slow, severity: warning}
            exp_annotations: {summary: "Job slow has not trained for 15 minutes. `supervisor status` says why."}
      - alertname: TrainingJobStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job_name: no-storage, condition: stalled, severity: critical}
            exp_annotations: {summary: "Every rank of job no-storage is idle or blocked. `supervisor status` gives the line."}
      - {alertname: TrainingJobQuiet, eval_time: 25m, exp_alerts: []}
      - alertname: TrainingJobQuiet
        eval_time: 31m
        exp_alerts:
          - exp_labels: {job_name: blocked, condition: quiet, severity: warning}
            exp_annotations: {summary: "Job blocked has issued no collective for 30 minutes. See `supervisor stacks`."}
      - alertname: TrainingRanksUnreachable
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job_name: cut-off, state: unreachable, severity: critical}
            exp_annotations: {summary: "The supervisor is out of touch with 16 ranks of job cut-off."}
      - alertname: TrainingSupervisorDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job: nccl-supervisor, instance: "head:8080", severity: warning}
            exp_annotations: {summary: "The supervisor at head:8080 does not answer. Jobs train on, but none is restarted."}

  - interval: 1m
    input_series:
      - {series: 'nccl_supervisor_incidents_total{job_name="shaky",kind="crash"}', values: 0x10 2x20}
      - {series: 'nccl_supervisor_incidents_total{job_name="shaky",kind="hang"}', values: 0x20 1x10}
      - {series: 'nccl_supervisor_incidents_total{job_name="fine",kind="crash"}', values: 9x10 11x20}
      - {series: 'nccl_supervisor_incidents_total{job_name="fine",kind="straggler"}', values: 0x10 5x20}
      - {series: 'nccl_supervisor_longest_wait_seconds{job_name="shaky"}', values: 360x30}
      - {series: 'nccl_supervisor_hold_seconds{job_name="shaky"}', values: 0x30}
      - {series: 'nccl_supervisor_longest_wait_seconds{job_name="fine"}', values: 360x30}
      - {series: 'nccl_supervisor_hold_seconds{job_name="fine"}', values: 600x30}
      - {series: 'nccl_supervisor_state{job_name="shaky",state="running"}', values: 1x30}
      - {series: 'nccl_supervisor_restarts_used{job_name="shaky"}', values: 3x30}
      - {series: 'nccl_supervisor_restarts_allowed{job_name="shaky"}', values: 3x30}
      - {series: 'nccl_supervisor_state{job_name="fine",state="running"}', values: 1x30}
      - {series: 'nccl_supervisor_restarts_used{job_name="fine"}', values: 0x30}
      - {series: 'nccl_supervisor_restarts_allowed{job_name="fine"}', values: 0x30}
      - {series: 'nccl_supervisor_ranks_with_unwatched_groups{job_name="shaky"}', values: 8x30}
      - {series: 'nccl_supervisor_ranks_with_unwatched_groups{job_name="fine"}', values: 8x10 0x20}
      - {series: 'nccl_supervisor_keeping_trouble{job_name="shaky"}', values: 0x10 1x20}
      - {series: 'nccl_supervisor_keeping_trouble{job_name="fine"}', values: 1x10 0x20}
      - {series: 'nccl_supervisor_keep_dir_trouble{job_name="shaky"}', values: 0x10 1x20}
      - {series: 'nccl_supervisor_keep_dir_trouble{job_name="fine"}', values: 1x10 0x20}
    alert_rule_test:
      - alertname: TrainingJobNotWriting
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job_name: shaky, severity: warning}
            exp_annotations: {summary: "Job shaky cannot write to its --keep-dir. `supervisor status` says why."}
      - alertname: TrainingJobNotKeeping
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job_name: shaky, severity: warning}
            exp_annotations: {summary: "Job shaky keeps no new steps in memory. `supervisor status` says why."}
      - alertname: TrainingJobPartlyUnwatched
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job_name: shaky, severity: warning}
            exp_annotations: {summary: "A hang in job shaky may go unseen. `supervisor status` says why."}
      - alertname: TrainingJobKeepsFailing
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job_name: shaky, severity: critical}
            exp_annotations: {summary: "Job shaky has had three or more faults in 30 minutes."}
      - alertname: TrainingJobHeldUp
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job_name: shaky, severity: warning}
            exp_annotations: {summary: "Ranks of job shaky have waited 6m 0s for another."}
      - alertname: TrainingJobOutOfRestarts
        eval_time: 30m
        exp_alerts:
          - exp_labels: {job_name: shaky, severity: warning}
            exp_annotations: {summary: "Job shaky has used its last restart. The next fault ends it."}

  - interval: 1m
    input_series:
      - {series: 'nccl_supervisor_incidents_total{job_name="drifting",kind="divergence"}', values: 0x10 1x20}
      - {series: 'nccl_supervisor_incidents_total{job_name="fine",kind="numeric"}', values: 0x30}
      - {series: 'nccl_supervisor_incidents_total{job_name="fine",kind="slowdown"}', values: 0x10 5x20}
    alert_rule_test:
      - alertname: TrainingJobHasBadNumbers
        eval_time: 20m
        exp_alerts:
          - exp_labels: {job_name: drifting, kind: divergence, severity: critical}
            exp_annotations: {summary: "Job drifting has had a divergence incident. See `supervisor incidents`."}
      - {alertname: TrainingJobKeepsFailing, eval_time: 20m, exp_alerts: []}
