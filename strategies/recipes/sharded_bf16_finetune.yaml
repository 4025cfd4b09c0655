# Fine-tunes a language model in bfloat16, with float32 master weights, gradients and AdamW's state
# sharded. Set the schedule's steps to the length of your run.
version: 1
optimizer:
  type: adamw
  lr: 2.0e-5
  weight_decay: 0.1
  betas: [0.9, 0.95]
schedule:
  type: cosine_decay
  steps: 1000
  warmup_steps: 30
no_decay: [bias, norm]
strategy:
  amp: true
  amp_configs:
    dtype: bfloat16
    mode: master
  gradient_clip: true
  sharding: true
  sharding_configs:
    stage: 2
