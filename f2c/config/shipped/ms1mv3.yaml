# F2C with a post-norm IResNet-50, for a set like MS1MV3. Its accuracy at that scale has not been measured.
data:
  size: 112
augment: {colour: 0.2, grey: 0.1, blur: 0.1, erase: 0.1}
backbone:
  name: postnorm50
  dim: 512
head:
  name: f2c
  momentum: 0.99
  margin: {name: cosface, scale: auto, margin: 0.4}
optim:
  name: muon
  lr: 0.2
  lr_steps: 2000
  weight_decay: 0.02
train:
  batch_size: 1024
  epochs: 20
  validations: 40
