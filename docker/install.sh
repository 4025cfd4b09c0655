#!/bin/sh
# The Dockerfile's two steps. "base" is the slow one, and does not depend on metaopt's source.
set -eu

# These are mounted only while a step runs, so they stay out of the image.
export PIP_FIND_LINKS=/run/wheels PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
if [ -s /run/secrets/pip.conf ]; then export PIP_CONFIG_FILE=/run/secrets/pip.conf; fi
if [ -s /run/secrets/ca.pem ]; then export PIP_CERT=/run/secrets/ca.pem; fi

add() {
  /opt/venv/bin/pip install --constraint /tmp/build/constraints.txt "$@"
}

case $1 in
  base)
    apt-get update
    # DeepSpeed compiles its operators when it first needs them.
    DEBIAN_FRONTEND=noninteractive apt-get install --yes --no-install-recommends \
      ca-certificates g++ openmpi-bin openssh-client python3-dev python3-venv tini
    rm -r /var/lib/apt/lists/*
    apt-get clean
    useradd --create-home --uid 1001 --user-group trainer
    python3 -m venv /opt/venv
    add ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch
    ;;
  metaopt)
    # The digits example needs only these two of the "examples" extra.
    add "/opt/metaopt[mpi,deepspeed]" scikit-learn tqdm
    ln -s /opt/metaopt/examples /opt/metaopt/launch /home/trainer/
    # A new volume takes its owner from the folder that it is mounted on.
    install -d -o trainer -g trainer /home/trainer/checkpoints
    rm -r /tmp/build
    ;;
esac
