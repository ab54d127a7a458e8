# A net that timm has pretrained on ImageNet, for a few hundred people. It needs the extra `timm`.
data:
  size: 64
augment: {colour: 0.2, grey: 0.1, blur: 0.1, erase: 0.1}
backbone:
  name: timm:resnet18.a1_in1k
  pretrained: true
  stage: 2  # its last stages, and its pooling, lose what tells aligned faces apart
  dim: 256
head:
  name: f2c
  scheme: partners  # a short run cannot wait for the memory to fill
  momentum: 0.9
  identity_share: 0
  margin: {name: cosface, scale: auto, margin: 0.3}
optim:
  name: muon
  lr: 0.05
  weight_decay: 0.05
train:
  images: 25000
  batch_size: 128
  validations: 4
