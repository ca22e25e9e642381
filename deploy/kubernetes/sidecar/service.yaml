# Gives each pod a name in DNS, for torchrun's rendezvous.
apiVersion: v1
kind: Service
metadata:
  name: train-sidecar
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train-sidecar
