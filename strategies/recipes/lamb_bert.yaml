# The first phase of BERT's pre-training, on sequences of 128 with batches of 65,536: LAMB, after
# You et al., "Large Batch Optimization for Deep Learning", with the figures of NVIDIA's and
# Graphcore's runs. Add gradient_accumulation to reach that batch.
version: 1
optimizer:
  type: lamb
  lr: 6.0e-3
  eps: 1.0e-6
  weight_decay: 0.01
schedule:
  type: linear
  steps: 7038
  warmup_steps: 2000
groups:
  - kind: [bias, norm]
    weight_decay: 0
    trust_ratio: false
strategy:
  amp: true
  gradient_clip: true
