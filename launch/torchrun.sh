#!/usr/bin/env bash
# Several ranks on this machine, under torchrun: launch/torchrun.sh RANKS SCRIPT [ARGUMENT...]
# MAX_RESTARTS says how often to start them again after a failure.
set -euo pipefail
if (($# < 2)) || [[ ! $1 =~ ^[1-9][0-9]*$ ]]; then
  echo "usage: $0 RANKS SCRIPT [ARGUMENT...]" >&2
  exit 2
fi
ranks=$1
shift
# torchrun's own choice, which it would otherwise announce in a banner.
((ranks == 1)) || export OMP_NUM_THREADS=${OMP_NUM_THREADS:-1}
# Without the "--", torchrun takes a script's flag for its own if one of its own starts that way.
exec "${PYTHON:-python}" -m torch.distributed.run \
  --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 --max-restarts "${MAX_RESTARTS:-0}" \
  --standalone --local-addr 127.0.0.1 --nproc-per-node "$ranks" -- "$@"
