# The small benchmark: about two minutes on one core. The head's settings suit short runs on thousands of identities.
data:
  size: 32
augment:
  mirror: false
backbone:
  name: tiny
  dim: 128
head:
  name: f2c
  momentum: 0.9
  identity_share: 0.1
  margin: {name: cosface, scale: 16, margin: 0.25}
optim:
  name: muon
  weight_decay: 0.02
train:
  images: 240000
  batch_size: 256
  validations: 4
