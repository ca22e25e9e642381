# shellcheck shell=bash
# Sourced by the checks, from the repository's root.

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

support=$PWD/tests/support

# free_ports COUNT: below the kernel's range, so that no connection takes one before its server has started.
free_ports() {
  PYTHONPATH=$support "${PYTHON:-python3}" -c \
    "from ports import reserved_port; print(*(reserved_port() for _ in range($1)))"
}
