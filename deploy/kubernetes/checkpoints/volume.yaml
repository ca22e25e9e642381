# For --keep-dir and the scripts' own checkpoints. It is no part of a job's folder, so that it outlives `kubectl delete -k`.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: checkpoints
spec:
  accessModes: [ReadWriteMany]  # All pods of a job must see the same files.
  resources:
    requests: {storage: 2Ti}
