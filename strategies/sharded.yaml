# The result of data parallel, with 1/N of the optimizer's state on each of N ranks.
version: 1
sharding: true
sharding_configs:
  stage: 1
