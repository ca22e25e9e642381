# shellcheck shell=bash
# Sourced by the checks.

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# wait_for WHAT COMMAND...: until the command succeeds. Only a broken check ever reaches the deadline.
wait_for() {
  local what=$1 deadline=$((SECONDS + 120))
  shift
  until "$@" >/dev/null 2>&1; do
    [ "$SECONDS" -lt "$deadline" ] || fail "gave up waiting for $what"
    sleep 0.2
  done
}

free_port() {
  "${PYTHON:-python3}" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])'
}
