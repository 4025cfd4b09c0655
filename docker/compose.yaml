# The digits example on two nodes of two ranks: sharding inside each node, BMUF between them.
#   docker compose -f docker/compose.yaml up --build
# "down" stops the job, which saves, and "up" resumes it. "down --volumes" forgets it.
x-node: &node
  build:
    context: ..
    dockerfile: docker/Dockerfile
    target: cpu
  entrypoint:
    - tini
    - --
    - metaopt
    - launch
    - --nodes=2
    - --procs-per-node=2
    - --master-addr=node0
    - --strategy=all_five
    - --set=bmuf.replica_size=node
  shm_size: 1gb
  stop_grace_period: 1m
  volumes:
    - checkpoints:/home/trainer/checkpoints

services:
  node0:
    <<: *node
    hostname: node0
    command: [--node-rank=0, examples/digits.py, --checkpoints, checkpoints]
  node1:
    <<: *node
    hostname: node1
    command: [--node-rank=1, examples/digits.py, --checkpoints, checkpoints]

volumes:
  checkpoints: {}
