#!/usr/bin/env bash
# Shows deploy/kubernetes to a real API server and Job controller on loopback. There is no kubelet: no pod runs.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/waiting.sh

work=$(mktemp -d)
servers=()
finish() {
  [ $? = 0 ] || tail -n 5 "$work"/*.log
  [ ${#servers[@]} = 0 ] || { kill -KILL "${servers[@]}" && wait; } 2>/dev/null || true
  rm -rf "$work"
}
trap finish EXIT
start() {
  "$@" &>"$work/$1.log" &
  servers+=($!)
}

read -r etcd_port peer_port port <<<"$(free_ports 3)"
etcd=http://127.0.0.1:$etcd_port peer=http://127.0.0.1:$peer_port token=$(openssl rand -hex 16)
openssl genrsa -out "$work/accounts.key" 2048 2>/dev/null
echo "$token,admin,1,system:masters" >"$work/tokens.csv"
start etcd --data-dir="$work/etcd" --listen-client-urls="$etcd" --advertise-client-urls="$etcd" \
  --listen-peer-urls="$peer" --initial-advertise-peer-urls="$peer" --initial-cluster="default=$peer"
start kube-apiserver --etcd-servers="$etcd" --bind-address=127.0.0.1 --advertise-address=127.0.0.1 \
  --secure-port="$port" --cert-dir="$work" --token-auth-file="$work/tokens.csv" --authorization-mode=RBAC \
  --endpoint-reconciler-type=none --service-cluster-ip-range=10.0.0.0/24 --service-account-issuer=check \
  --service-account-key-file="$work/accounts.key" --service-account-signing-key-file="$work/accounts.key"

export KUBECONFIG=$work/kubeconfig KUBECACHEDIR=$work/cache # Never the user's own cluster.
{
  kubectl config set-cluster check --server="https://127.0.0.1:$port" --certificate-authority="$work/apiserver.crt"
  kubectl config set-credentials admin --token="$token"
  kubectl config set-context check --cluster=check --user=admin
  kubectl config use-context check
} >/dev/null
wait_for "the API server" kubectl get --raw=/readyz
start kube-controller-manager --kubeconfig="$KUBECONFIG" --secure-port=0 --leader-elect=false \
  --controllers=job,serviceaccount,podgc

for level in restricted baseline privileged; do
  kubectl create namespace "$level"
  kubectl label namespace "$level" pod-security.kubernetes.io/{enforce,warn}="$level"
done >/dev/null

# Pod Security refuses only pods. For a Deployment or a Job it warns, so warnings must count.
dry_run() { kubectl apply --namespace="$1" --dry-run=server --validate=strict --warnings-as-errors --filename=-; }
# refused REASON COMMAND...: the proof that a check can fail.
refused() {
  local output
  ! output=$("${@:2}" 2>&1) && [[ $output == *"$1"* ]] || fail "${*:2} was not refused for '$1': $output"
  echo "ok: refused, with '$1'"
}

cp -r deploy/kubernetes "$work" && cd "$work/kubernetes"
rm -f supervisor/token
refused "token: no such file" kustomize build supervisor
openssl rand -hex 32 >supervisor/token
kustomize build supervisor | dry_run restricted
kustomize build sidecar | dry_run restricted
kustomize build run | dry_run baseline
dry_run restricted <checkpoints/volume.yaml
kustomize build supervisor | sed 's/runAsNonRoot: true/runAsNonRoot: false/' | refused PodSecurity dry_run restricted
kustomize build run | sed 's/onExitCodes/onExitCode/' | refused "unknown field" dry_run baseline

# with_options FOLDER: builds it as a user would, who has taken the comment signs off its components.
with_options() {
  cp -r "$1" "$1-with-options"
  sed -i -E 's/^# (components:|  - )/\1/' "$1-with-options/kustomization.yaml"
  kustomize build "$1-with-options"
}
# has FILE KIND JSONPATH EXPECTED
has() {
  local found
  found=$(kubectl label --local --filename="$1" checked=yes --output="jsonpath={.kind}={$3}{'\n'}" | sed -n "s/^$2=//p")
  [ "$found" = "$4" ] || fail "$1: $3 of the $2 is '$found', not '$4'"
}
echo https://chat.example/hook >options/webhook/url
for folder in supervisor run sidecar kubeflow; do with_options "$folder" >"$folder.yaml"; done
dry_run restricted <supervisor.yaml
has supervisor.yaml NetworkPolicy '.spec.egress[*].ports[*].port' '53 53 443'
has supervisor.yaml NetworkPolicy '.spec.ingress[*].ports[*].port' 'grpc http grpc'
has supervisor.yaml Deployment '..secretKeyRef.key' 'url token'
limits='{"memory":"520Gi","nvidia.com/gpu":8,"rdma/hca_shared_devices_a":1}' pod=.spec.template.spec
for built in run.yaml sidecar.yaml; do
  dry_run privileged <"$built"
  refused IPC_LOCK dry_run baseline <"$built"
  has "$built" Job "$pod.containers[*].resources.limits" "$limits"
done
has sidecar.yaml Job "$pod.securityContext.runAsUser" 0
has sidecar.yaml Job "$pod.initContainers[*].name" 'export wait-for-first-pod sidecar'
has sidecar.yaml Job "$pod.initContainers[2].securityContext.capabilities" '{"add":["IPC_LOCK"],"drop":["ALL"]}'
has kubeflow.yaml TrainJob .spec.trainer.resourcesPerNode.limits "$limits"
has kubeflow.yaml TrainingRuntime ..capabilities.add '["IPC_LOCK"]'
echo "ok: the options"

# The Job that Kubeflow would make of its template.
template=$(kubectl label --local --filename=kubeflow/trainjob.yaml checked=yes \
  --output='jsonpath={.spec.template.spec.replicatedJobs[0].template.spec}')
echo '{"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "kubeflow"},
  "spec": {"completions": 2, "parallelism": 2,' "${template#\{}}" | dry_run baseline

# The pod failure policy. We play the kubelet, and say how a pod has ended.
pending() {
  kubectl get pods --selector="batch.kubernetes.io/job-completion-index=$1" --field-selector=status.phase=Pending \
    --output=name | grep .
}
exits() {
  wait_for "a pod of index $1" pending "$1"
  kubectl patch "$(pending "$1")" --subresource=status --type=merge --patch="status:
    {phase: Failed, containerStatuses: [{name: trainer, state: {terminated: {exitCode: $2}}}]}" >/dev/null
}
job_has() { [[ $(kubectl get job train --output="jsonpath={.status.$1}") == "$2" ]]; }
# new_job NAMESPACE
new_job() {
  kubectl create namespace "$1"
  kubectl config set-context check --namespace="$1"
  kustomize build run | kubectl apply --filename=-
} >/dev/null
both_are_replaced() { for index in 0 1; do wait_for "a new pod of index $index" pending "$index"; done; }

new_job unfit
exits 0 75
exits 1 143
both_are_replaced
job_has failed "" || fail "exits with 75 and 143 were counted as failures"
echo "ok: pods that exit with 75 and 143 are replaced, and not counted"
exits 0 2
wait_for "the Job to fail" job_has 'conditions[0].reason' PodFailurePolicy
echo "ok: a pod that exits with 2 fails the Job"

new_job failing
for _ in 1 2; do
  for index in 0 1; do exits "$index" 1; done
  both_are_replaced
done
exits 0 1
wait_for "the Job to fail" job_has 'conditions[0].reason' MaxFailedIndexesExceeded
echo "ok: pods that exit with 1 are replaced twice, and then the Job fails"

new_job dead-node
wait_for "a pod" pending 0
doomed=$(pending 0)
kubectl create --filename=- >/dev/null <<OBJECTS
apiVersion: v1
kind: Node
metadata: {name: dead}
---
apiVersion: v1
kind: Binding
metadata: {name: ${doomed#pod/}}
target: {kind: Node, name: dead}
OBJECTS
kubectl patch "$doomed" --subresource=status --type=merge --patch='status: {phase: Running}' >/dev/null
# Kubernetes would evict it after five minutes.
echo '{"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": "'"${doomed#pod/}"'"}}' |
  kubectl create --raw="/api/v1/namespaces/dead-node/pods/${doomed#pod/}/eviction" --filename=- >/dev/null
wait_for "the eviction" job_has terminating 1
! pending 0 >/dev/null || fail "a pod on a dead node was replaced by itself, which the docs deny"
kubectl taint node dead node.kubernetes.io/out-of-service=nodeshutdown:NoExecute >/dev/null
wait_for "a new pod" pending 0
job_has failed "" || fail "a dead node was counted as a failure"
echo "ok: a pod on a dead node is replaced once the node is marked out of service, and not counted"
