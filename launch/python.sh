#!/usr/bin/env bash
# One process: launch/python.sh SCRIPT [ARGUMENT...]
set -euo pipefail
if (($# < 1)); then
  echo "usage: $0 SCRIPT [ARGUMENT...]" >&2
  exit 2
fi
exec "${PYTHON:-python}" "$@"
