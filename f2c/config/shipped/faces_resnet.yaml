# The large recipes' method on a narrow IResNet-18, for 47 TFLOP. It has no degradations, like the peer that it is set beside.
base: ms1mv3
data:
  size: 32
augment: {colour: 0, grey: 0, blur: 0, erase: 0}
backbone:
  name: iresnet18
  width: 0.25
  dim: 256
head:
  identity_share: 0
  margin: {name: cosface, scale: 24, margin: 0.3}
train:
  images: 500000
  batch_size: 256
  validations: 4
