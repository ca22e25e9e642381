#!/usr/bin/env bash
# With no Docker engine: replays the RUN steps of deploy/Dockerfile's first stage, and tries the venv that they make.
set -euo pipefail
cd "$(dirname "$0")/.."
. scripts/waiting.sh

work=$(mktemp -d)
daemon=
trap '[ -z "$daemon" ] || kill "$daemon"; rm -rf "$work"' EXIT
unset PYTHONPATH "${!NCCL_SUPERVISOR_@}"

mkdir "$work/build"
sed -n 's/^!//p' .dockerignore | xargs cp -a --parents --target-directory="$work/build"
steps=$(sed -n '/^FROM .* AS build$/,/^FROM /p' deploy/Dockerfile | sed -z 's/\\\n//g' | sed -n 's/^RUN //p')
cd "$work/build"
while read -r step; do
  step=${step/#python /${PYTHON:-python3} }
  PIP_QUIET=1 PIP_DISABLE_PIP_VERSION_CHECK=1 sh -c "${step//\/opt\/venv/$work/venv}" </dev/null
done <<<"$steps"
cd "$work" && rm -r build # As in the second stage.

! venv/bin/python -c 'import torch' 2>/dev/null || fail "the image has torch"
address=127.0.0.1:$(free_ports 1)
export NCCL_SUPERVISOR_TOKEN=check NCCL_SUPERVISOR_RUNTIME_DIR=$work/run
venv/bin/supervisor serve --listen="$address" --state-dir=state &
daemon=$!
# What the kubelet's probe asks: no token, and no service's name.
wait_for "a healthy supervisor" venv/bin/python -c "
import grpc
from grpc_health.v1 import health_pb2 as pb, health_pb2_grpc as rpc
answer = rpc.HealthStub(grpc.insecure_channel('$address')).Check(pb.HealthCheckRequest(), timeout=5)
assert answer.status == answer.SERVING"
venv/bin/supervisor status --supervisor="$address"

venv/bin/supervisor export volume
volume/with-ncclext true
shellcheck volume/with-ncclext
(cd volume && ../venv/bin/python -S -c 'import nccl_supervisor.ncclext.attach')
echo "ok: without torch, in a venv of $(du -sm venv | cut -f1) MiB, serve is healthy and export works"
