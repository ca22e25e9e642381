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
  --controllers=job,serviceaccount

for level in restricted baseline; do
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
kustomize build supervisor | sed 's/runAsNonRoot: true/runAsNonRoot: false/' | refused PodSecurity dry_run restricted
kustomize build run | sed 's/onExitCodes/onExitCode/' | refused "unknown field" dry_run baseline

# The pod failure policy. We play the kubelet, and say how a pod has ended.
kubectl config set-context check --namespace=baseline >/dev/null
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
kustomize build run | kubectl apply --filename=- >/dev/null
exits 0 75
exits 1 143
for index in 0 1; do wait_for "a new pod of index $index" pending "$index"; done
job_has failed "" || fail "exits with 75 and 143 were counted as failures"
echo "ok: pods that exit with 75 and 143 are replaced, and not counted"
exits 0 1
wait_for "the Job to fail" job_has 'conditions[0].reason' PodFailurePolicy
echo "ok: a pod that exits with 1 fails the Job"
