#!/usr/bin/env bash
# Checks deploy/ with the real tools. Needs micromamba, openssl, systemd-analyze, and Python 3.11 or newer.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/waiting.sh

tools=$PWD/.venv-deploy
if [ ! -f "$tools/ready" ]; then
  micromamba create --quiet --yes --prefix "$tools" --override-channels --channel conda-forge \
    etcd kubernetes-server kubernetes-client kustomize shellcheck
  touch "$tools/ready"
fi
export PATH=$tools/bin:$PATH

shellcheck --external-sources scripts/*.sh deploy/slurm/*.sbatch
echo "ok: shellcheck"

# It exits with 0 for a misspelt key or a bad value, and only prints a line.
if ! remarks=$(systemd-analyze verify deploy/nccl-supervisor.service 2>&1) || [ -n "$remarks" ]; then
  fail "systemd-analyze: $remarks"
fi
echo "ok: systemd-analyze"

scripts/check-kubernetes.sh
scripts/check-image.sh
