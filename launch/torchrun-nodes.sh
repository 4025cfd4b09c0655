#!/usr/bin/env bash
# One node's part of a job under torchrun. Run it on every node, with NODE_RANK counting from 0:
#   launch/torchrun-nodes.sh NODE_0 NODES NODE_RANK RANKS_PER_NODE SCRIPT [ARGUMENT...]
# MASTER_PORT is a free port on NODE_0. MAX_RESTARTS says how often to restart after a failure.
set -euo pipefail
if (($# < 5)); then
  echo "usage: $0 NODE_0 NODES NODE_RANK RANKS_PER_NODE SCRIPT [ARGUMENT...]" >&2
  exit 2
fi
exec "${PYTHON:-python}" -m metaopt launch --master-addr="$1" --nodes="$2" --node-rank="$3" \
  --procs-per-node="$4" --master-port="${MASTER_PORT:-29500}" --max-restarts="${MAX_RESTARTS:-0}" \
  -- "${@:5}"
