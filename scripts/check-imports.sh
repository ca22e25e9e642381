#!/usr/bin/env bash
# Checks the import directions that pyproject.toml states.
set -euo pipefail
cd "$(dirname "$0")/.."

# On a copy, because import-linter skips a folder without __init__.py, and two of ours must have none.
copy=$(mktemp -d)
trap 'rm -rf "$copy"' EXIT
cp -rL src/nccl_supervisor "$copy"
touch "$copy"/nccl_supervisor/{proto,supervisor}/__init__.py
PYTHONPATH=$copy .venv/bin/lint-imports --no-cache
