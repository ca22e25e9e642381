apiVersion: v1
kind: Service
metadata:
  name: nccl-supervisor
  labels:
    app.kubernetes.io/name: nccl-supervisor
spec:
  selector:
    app.kubernetes.io/name: nccl-supervisor
  ports:
    - {name: grpc, port: 29450, targetPort: grpc}
    - {name: http, port: 29451, targetPort: http}
