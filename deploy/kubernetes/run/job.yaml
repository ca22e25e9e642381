# Two nodes under `supervisor run`. The image must have this package installed.
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2  # As parallelism and --nnodes.
  parallelism: 2
  # Exit status 1 may mean only that a peer or the supervisor was missing, so it gets new pods too.
  # For each index, since one failure ends every pod, and would use up a backoffLimit at once in a large Job.
  backoffLimitPerIndex: 2
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      # Evicted or preempted.
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
      # 75: this node is unfit, and the others wait for a new pod. 143: stopped along with an evicted pod.
      - action: Ignore
        onExitCodes: {containerName: trainer, operator: In, values: [75, 143]}
      # The command or the token is wrong. New pods would do no better.
      - action: FailJob
        onExitCodes: {containerName: trainer, operator: In, values: [2]}
  template:
    metadata:
      labels:
        nccl-supervisor/client: "true"  # For the supervisor's NetworkPolicy.
    spec:
      restartPolicy: Never
      # A last snapshot, then --shutdown-timeout for the workers to save, and as long again to write --keep-dir.
      terminationGracePeriodSeconds: 260
      enableServiceLinks: false
      containers:
        - name: trainer
          image: my-training-image
          command:
            - supervisor
            - run
            - --supervisor=nccl-supervisor:29450
            - --job=train
            - --nnodes=2
            - --node-rank=$(JOB_COMPLETION_INDEX)
            - --nproc-per-node=gpu
            - --max-restarts=3
            - --shutdown-timeout=120
            - --keep-dir=/checkpoints/train-kept
            - --keep-memory=320G  # Twice the state of eight ranks, at 20 GiB each.
            - --rdzv-conf=join_timeout=28800  # Eight hours for a pod to be scheduled or replaced.
            - train.py
          env:
            - name: NCCL_SUPERVISOR_TOKEN
              valueFrom:
                secretKeyRef: {name: nccl-supervisor-token, key: token}
            - name: PET_LOCAL_ADDR  # Or a pod that starts before the supervisor's Service offers a name no peer knows.
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
          resources:
            limits: {nvidia.com/gpu: 8, memory: 520Gi}  # --keep-memory, and 200 GiB for the script.
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
            - {name: checkpoints, mountPath: /checkpoints}
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
        - name: shm  # NCCL and DataLoader need more than a container's 64 MiB.
          emptyDir: {medium: Memory}
