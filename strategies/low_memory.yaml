# For a model that barely fits: half-precision activations, small micro-batches, and sharded
# gradients and optimizer state. Make the loader's batch a quarter of the one you want.
version: 1
amp: true
gradient_accumulation: true
gradient_accumulation_configs:
  k_steps: 4
sharding: true
sharding_configs:
  stage: 2
