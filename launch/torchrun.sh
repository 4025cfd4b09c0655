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
# torchrun's stores would listen on every interface. So it meets itself through a file, and leaves
# the ranks' store to rank 0, which opens it on loopback.
export TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
file=$(mktemp)
exec 9<>"$file"
rm "$file" # It lasts as long as torchrun does.
# Without the "--", torchrun takes a script's flag for its own if one of its own starts that way.
exec "${PYTHON:-python}" -m torch.distributed.run \
  --signals-to-handle SIGTERM,SIGINT,SIGHUP,SIGQUIT,SIGUSR1 --max-restarts "${MAX_RESTARTS:-0}" \
  --rdzv-backend c10d --rdzv-conf store_type=file --rdzv-endpoint /dev/fd/9 \
  --local-addr 127.0.0.1 --nproc-per-node "$ranks" -- "$@"
