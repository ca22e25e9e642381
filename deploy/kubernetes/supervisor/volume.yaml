# The history. Running jobs do not depend on it.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: nccl-supervisor
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 2Gi}
