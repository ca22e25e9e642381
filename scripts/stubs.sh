#!/usr/bin/env bash
# Generates the gRPC stubs in proto/v1. With --check, fails if the committed ones are stale.
set -euo pipefail
cd "$(dirname "$0")/.."

# Stubs from a newer generator refuse the older grpcio and protobuf that training images hold.
venv=.venv-stubs
if [ ! -f "$venv/ready" ]; then
  "${PYTHON:-python3}" -m venv "$venv"
  "$venv/bin/pip" install --quiet grpcio-tools==1.62.3 mypy-protobuf==3.6.0 'setuptools<81'
  touch "$venv/ready"
fi

out=$(mktemp -d)
trap 'rm -rf "$out"' EXIT
protoc() { PATH="$PWD/$venv/bin:$PATH" python -W ignore -m grpc_tools.protoc -I src "$@"; }
protoc --python_out="$out" --mypy_out=quiet:"$out" src/nccl_supervisor/proto/v1/*.proto
protoc --grpc_python_out="$out" --mypy_grpc_out=quiet:"$out" src/nccl_supervisor/proto/v1/supervisor.proto

for stub in "$out"/nccl_supervisor/proto/v1/*; do
  committed=proto/v1/$(basename "$stub")
  if [ "${1:-}" != --check ]; then
    cp "$stub" "$committed"
  elif ! cmp -s "$stub" "$committed"; then
    echo "$committed is stale. Run: make stubs" >&2
    exit 1
  fi
done
