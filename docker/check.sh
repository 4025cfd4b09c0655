#!/usr/bin/env bash
# Builds the CPU image and trains in it: docker/check.sh [--bootstrap] [BUILD OPTION...]
# It uses Docker's engine if one answers, and otherwise buildah, as root.
#   --bootstrap   make the base image with debootstrap, from apt's mirror, and pull nothing
# pip's own PIP_CONFIG_FILE, PIP_CERT and PIP_FIND_LINKS (one folder) are lent to the build.
set -euo pipefail
cd "$(dirname "$0")/.."
image=localhost/metaopt base=localhost/metaopt-base

if docker info &>/dev/null; then
  tool=docker
  has() { docker image inspect "$1" &>/dev/null; }
  import() { tar -C "$1" -c . | docker import - "$2"; }
  setting() { docker image inspect --format "{{range .Config.$1}}{{println .}}{{end}}" $image; }
  inside() { docker run --rm --shm-size 1g $image "$@"; }
else
  tool=buildah
  export BUILDAH_ISOLATION=${BUILDAH_ISOLATION:-chroot} STORAGE_DRIVER=${STORAGE_DRIVER:-vfs}
  has() { buildah inspect --type image "$1" &>/dev/null; }
  import() {
    local empty
    empty=$(buildah from scratch)
    buildah add --quiet "$empty" "$1" /
    buildah config --env PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin "$empty"
    buildah commit --quiet --rm "$empty" "$2"
  }
  setting() {
    buildah inspect --type image --format "{{range .OCIv1.Config.$1}}{{println .}}{{end}}" $image
  }
  inside() { # buildah leaves the entry point out.
    local entry
    mapfile -t entry < <(setting Entrypoint | grep .)
    buildah run --env TINI_SUBREAPER=1 "$container" -- "${entry[@]}" "$@"
  }
fi

options=()
if [[ ${1:-} == --bootstrap ]]; then
  shift
  if ! has $base; then
    root=$(mktemp -d)
    chmod 755 "$root"
    # shellcheck disable=SC2016 # The field is apt's to fill in.
    mirror=$(apt-get indextargets --format '$(REPO_URI)' 'Label: Debian' | sed -n 1p)
    debootstrap --variant=minbase bookworm "$root" "$mirror" >/dev/null
    import "$root" $base
    rm -r --one-file-system "$root"
  fi
  options+=(--build-arg "BASE=$base")
fi
[[ -f ${PIP_CONFIG_FILE:-} ]] && options+=(--secret "id=pip.conf,src=$PIP_CONFIG_FILE")
[[ -f ${PIP_CERT:-} ]] && options+=(--secret "id=ca.pem,src=$PIP_CERT")
[[ -d ${PIP_FIND_LINKS:-} ]] && options+=(--build-context "wheels=$PIP_FIND_LINKS")
$tool build -f docker/Dockerfile --target cpu -t $image "${options[@]}" "$@" .

if [[ $tool == buildah ]]; then
  container=$(buildah from --pull-never $image)
  trap 'buildah rm "$container" >/dev/null' EXIT
fi

expect() { # PATTERN COMMAND...
  local output
  echo "== ${*:2}" | sed -n 1p
  if ! output=$(inside "${@:2}" 2>&1) || ! grep -E "$1" <<<"$output"; then
    printf '%s\nFAILED: expected status 0 and a line like: %s\n' "$output" "$1" >&2
    exit 1
  fi
}

trained='held-out accuracy: (9[5-9]|100)\.'
mapfile -t default < <(setting Cmd | grep .)
expect '^[1-9]' id -u
expect "$trained" "${default[@]}"
expect "$trained" metaopt launch --via mpirun --procs-per-node 2 examples/digits.py
expect "$trained" metaopt launch --procs-per-node 2 --set sharding=true --set engine=deepspeed \
  examples/digits.py --epochs 20
expect 'No problems' metaopt launch --procs-per-node 2 -m metaopt doctor
expect '^clean$' sh -c '! env | grep ^PIP_ && ! pip config list | grep . &&
  ! find /run/wheels /run/secrets -type f -size +0 2>/dev/null | grep . && echo clean'
# "docker stop" signals the entry point, which is this shell's parent.
# shellcheck disable=SC2016
expect 'stopped and saved' sh -c '
  (until [ -n "$(ls checkpoints)" ]; do sleep 0.2; done; kill -TERM $PPID) &
  metaopt launch --procs-per-node 2 examples/digits.py --epochs 9999 --checkpoints checkpoints &
  job=$!; trap "kill -TERM $job" TERM; wait $job; wait $job; [ $? = 143 ]'
echo "The image is good."
