# Kubeflow Trainer 2 sets PET_NNODES, PET_NPROC_PER_NODE, PET_NODE_RANK, PET_MASTER_ADDR and PET_MASTER_PORT for
# torchrun, and `supervisor run` reads the same. The image must have this package installed.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: torch-supervised
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: node
          template:
            metadata:
              labels:
                trainer.kubeflow.org/trainjob-ancestor-step: trainer
            spec:
              # As in ../run/job.yaml, which says why.
              completionMode: Indexed
              backoffLimitPerIndex: 2
              maxFailedIndexes: 0
              podFailurePolicy:
                rules:
                  - action: Ignore
                    onPodConditions:
                      - {type: DisruptionTarget, status: "True"}
                  - action: Ignore
                    onExitCodes: {containerName: node, operator: In, values: [75, 143]}
                  - action: FailJob
                    onExitCodes: {containerName: node, operator: In, values: [2]}
              template:
                metadata:
                  labels:
                    nccl-supervisor/client: "true"  # For the supervisor's NetworkPolicy.
                spec:
                  restartPolicy: Never
                  terminationGracePeriodSeconds: 260
                  enableServiceLinks: false
                  containers:
                    - name: node
                      image: my-training-image
                      env:
                        - name: NCCL_SUPERVISOR_SUPERVISOR
                          value: nccl-supervisor:29450
                        - name: NCCL_SUPERVISOR_JOB  # The TrainJob's name.
                          valueFrom:
                            fieldRef: {fieldPath: "metadata.labels['jobset.sigs.k8s.io/jobset-name']"}
                        - name: NCCL_SUPERVISOR_KEEP_DIR
                          value: /checkpoints/$(NCCL_SUPERVISOR_JOB)-kept
                        - name: NCCL_SUPERVISOR_TOKEN
                          valueFrom:
                            secretKeyRef: {name: nccl-supervisor-token, key: token}
                        - name: PET_LOCAL_ADDR  # Unlike the first pod's name, it works before DNS knows the pod.
                          valueFrom:
                            fieldRef: {fieldPath: status.podIP}
                        - name: PET_RDZV_CONF  # Eight hours for a pod to be scheduled or replaced.
                          value: join_timeout=28800
                      volumeMounts:
                        - {name: shm, mountPath: /dev/shm}
                        - {name: checkpoints, mountPath: /checkpoints}
                  volumes:
                    - name: checkpoints
                      persistentVolumeClaim: {claimName: checkpoints}
                    - name: shm
                      emptyDir: {medium: Memory}
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: train-kubeflow
spec:
  runtimeRef: {kind: TrainingRuntime, name: torch-supervised}
  trainer:
    numNodes: 2
    command: [supervisor, run, --max-restarts=3, --shutdown-timeout=120, --keep-memory=320G, train.py]
    resourcesPerNode:
      limits: {nvidia.com/gpu: 8, memory: 520Gi}  # --keep-memory, and 200 GiB for the script.
