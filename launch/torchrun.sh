#!/usr/bin/env bash
# Several ranks on this machine, under torchrun: launch/torchrun.sh RANKS SCRIPT [ARGUMENT...]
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
  --standalone --local-addr 127.0.0.1 --nproc-per-node "$ranks" -- "$@"
