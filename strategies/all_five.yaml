# All five meta-optimizers. It needs SGD, and an even number of ranks from 4 up: each pair shards
# one replica, and the replicas meet after every fourth window.
version: 1
lars: true
amp: true
gradient_accumulation: true
gradient_accumulation_configs:
  k_steps: 2
sharding: true
bmuf: true
bmuf_configs:
  replica_size: 2
  global_sync_iter: 4
