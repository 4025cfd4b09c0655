# ResNet-50 on ImageNet with batches of 16,384 for 90 epochs, at 78 updates to an epoch: LARS, five
# epochs of warm-up, then quadratic decay. The method is that of You, Gitman and Ginsburg, "Large
# Batch Training of Convolutional Networks", and the rates are MLPerf's for that batch.
version: 1
optimizer:
  type: lars
  lr: 25.0
  momentum: 0.9
  weight_decay: 1.0e-4
  lars_coeff: 0.001
schedule:
  type: polynomial
  power: 2
  steps: 7020
  end_lr: 1.0e-4
  warmup_steps: 390
groups:
  - kind: [bias, norm]
    weight_decay: 0
    trust_ratio: false
strategy:
  amp: true
