# A small net for real faces, tuned on CelebA: about three minutes on one core.
data:
  size: 32
augment: {colour: 0.2, grey: 0.1, blur: 0.1, erase: 0.1}
backbone:
  name: tiny
  dim: 256
head:
  name: f2c
  momentum: 0.9
  identity_share: 0
  margin: {name: cosface, scale: 24, margin: 0.3}
optim:
  name: muon
  lr: 0.1
  weight_decay: 0.05
train:
  images: 500000
  batch_size: 256
  validations: 4
