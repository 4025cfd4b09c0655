#!/usr/bin/env bash
# A rank for each slot of a hostfile, under Open MPI or MPICH:
#   launch/mpirun-hosts.sh HOSTFILE SCRIPT [ARGUMENT...]
# Every host needs this folder and this Python at the same paths. SSH names a stand-in for ssh.
set -euo pipefail
if (($# < 2)); then
  echo "usage: $0 HOSTFILE SCRIPT [ARGUMENT...]" >&2
  exit 2
fi
exec "${PYTHON:-python}" -m metaopt launch --via=mpirun --hostfile="$1" ${SSH:+--ssh="$SSH"} \
  -- "${@:2}"
