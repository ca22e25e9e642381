# Two nodes under torchrun, watched by a sidecar. The training image needs nothing of ours.
apiVersion: batch/v1
kind: Job
metadata:
  name: train-sidecar
spec:
  completionMode: Indexed
  completions: 2  # As parallelism and --nnodes.
  parallelism: 2
  # torchrun exits with 1 whatever the cause, so only an eviction can be told from a failure.
  # For each index, since one failure ends every pod, and would use up a backoffLimit at once in a large Job.
  backoffLimitPerIndex: 2
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - {type: DisruptionTarget, status: "True"}
  template:
    metadata:
      labels:
        nccl-supervisor/client: "true"  # For the supervisor's NetworkPolicy.
    spec:
      restartPolicy: Never
      subdomain: train-sidecar
      # torchrun gives the workers 30 s. The sidecar is stopped after that, and has --shutdown-timeout to write --keep-dir.
      terminationGracePeriodSeconds: 260
      enableServiceLinks: false
      # The sidecar can inspect and signal the workers only in their process namespace, and as their user.
      shareProcessNamespace: true
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        seccompProfile:
          type: RuntimeDefault
      initContainers:
        - name: export
          image: nccl-supervisor
          command: [supervisor, export, /opt/ncclext]
          resources: &small
            requests: {cpu: 100m, memory: 128Mi}
            limits: {memory: 512Mi}
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: ncclext, mountPath: /opt/ncclext}
        # torchrun gives the first pod's store only its read_timeout of 60 s to come up. A longer one would also
        # keep it waiting for a store whose node has died.
        - name: wait-for-first-pod
          image: nccl-supervisor
          command:
            - timeout
            - "28800"
            - bash
            - -c
            - |
              [ "$1" = 0 ] && exit
              echo "waiting for $2"
              until true 2>/dev/null >"/dev/tcp/${2/://}"; do sleep 2; done
            - wait-for-first-pod
            - $(JOB_COMPLETION_INDEX)
            - train-sidecar-0.train-sidecar:29400
          resources: *small
          securityContext: *confined
        - name: sidecar
          image: nccl-supervisor
          restartPolicy: Always  # This makes it a sidecar: it runs beside the trainer, and is stopped after it.
          command:
            - supervisor
            - agent
            - --supervisor=nccl-supervisor:29450
            - --job=train-sidecar
            - --shutdown-timeout=120
            - --keep-dir=/checkpoints/train-sidecar-kept
            - --keep-memory=320G  # Twice the state of eight ranks, at 20 GiB each.
          env:
            - name: NCCL_SUPERVISOR_SOCKET
              value: /run/nccl-supervisor/agent.sock
            - name: NCCL_SUPERVISOR_TOKEN
              valueFrom:
                secretKeyRef: {name: nccl-supervisor-token, key: token}
          resources:
            requests: {cpu: 100m, memory: 128Mi}
            # State that it fetches from other pods counts against this container, and not against the trainer.
            limits: {memory: 162Gi}
          securityContext: *confined
          volumeMounts:
            - {name: socket, mountPath: /run/nccl-supervisor}
            - {name: tmp, mountPath: /tmp}
            - {name: checkpoints, mountPath: /checkpoints}
      containers:
        - name: trainer
          image: my-training-image
          command:
            - /opt/ncclext/with-ncclext
            - torchrun
            - --nnodes=2
            - --nproc-per-node=gpu
            - --max-restarts=3
            - --rdzv-backend=c10d
            # In full, as in the first pod's /etc/hosts: torchrun asks just once whether it is the host,
            # and DNS may not know the pod yet.
            - --rdzv-endpoint=train-sidecar-0.train-sidecar.$(NAMESPACE).svc.cluster.local:29400
            - --rdzv-id=train-sidecar
            - --rdzv-conf=join_timeout=28800  # Eight hours for a pod to be scheduled or replaced.
            - train.py
          env:
            - name: NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: NCCL_SUPERVISOR_SOCKET
              value: /run/nccl-supervisor/agent.sock
            # PyTorch's watchdog ends the process. In torchrun's mode 1 a script runs on with a wrong tensor.
            - name: TORCH_NCCL_ASYNC_ERROR_HANDLING
              value: "3"
            # Without it, torchrun's restarts fail.
            - name: TORCH_DISABLE_SHARE_RDZV_TCP_STORE
              value: "1"
          resources:
            limits: {nvidia.com/gpu: 8, memory: 520Gi}  # --keep-memory, and 200 GiB for the script.
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: ncclext, mountPath: /opt/ncclext, readOnly: true}
            - {name: socket, mountPath: /run/nccl-supervisor}
            - {name: shm, mountPath: /dev/shm}
            - {name: checkpoints, mountPath: /checkpoints}  # At the sidecar's path, since the workers read it too.
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
        - name: ncclext
          emptyDir: {}
        - name: socket
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        - name: shm  # NCCL and DataLoader need more than a container's 64 MiB.
          emptyDir: {medium: Memory}
