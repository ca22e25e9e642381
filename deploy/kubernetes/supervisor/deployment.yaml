apiVersion: apps/v1
kind: Deployment
metadata:
  name: nccl-supervisor
spec:
  # Never two at once: each would see only some nodes of a job. Jobs train on while there is none.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app.kubernetes.io/name: nccl-supervisor
  template:
    metadata:
      labels:
        app.kubernetes.io/name: nccl-supervisor
    spec:
      automountServiceAccountToken: false
      # Or the Service's name turns into NCCL_SUPERVISOR_* variables, among our settings.
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: supervisor
          image: nccl-supervisor
          command:
            - supervisor
            - serve
            - --listen=[::]:29450
            - --http=[::]:29451
            - --state-dir=/var/lib/nccl-supervisor
          env:
            - name: NCCL_SUPERVISOR_TOKEN
              valueFrom:
                secretKeyRef: {name: nccl-supervisor-token, key: token}
            # Below the mount point: an emptyDir is open to all users, and we refuse that for our sockets.
            - name: NCCL_SUPERVISOR_RUNTIME_DIR
              value: /tmp/nccl-supervisor
          ports:
            - {name: grpc, containerPort: 29450}
            - {name: http, containerPort: 29451}
          readinessProbe:
            grpc: {port: 29450}
            periodSeconds: 2
            timeoutSeconds: 5
          # Patient, as it also covers the start and the moment when all nodes reconnect.
          livenessProbe:
            grpc: {port: 29450}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: 250m, memory: 256Mi}
            limits: {cpu: "2", memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: state, mountPath: /var/lib/nccl-supervisor}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: state
          persistentVolumeClaim: {claimName: nccl-supervisor}
        - name: tmp
          emptyDir: {sizeLimit: 64Mi}
