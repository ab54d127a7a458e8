# A baseline: the settings of arcface_torch's configs/ms1mv3_r50.py, on 8 GPUs.
seed: 2048
data:
  size: 112
backbone:
  name: iresnet50
  dim: 512
head:
  name: partial_fc
  sample_rate: 1
  margin: {name: arcface, scale: 64, margin: 0.5}
optim:
  name: sgd
  lr: 0.1
  momentum: 0.9
  nesterov: false
  weight_decay: 5e-4
  clip: 5
  warmup: 0
  decay: linear
train:
  batch_size: 1024
  epochs: 20
  validations: 40
