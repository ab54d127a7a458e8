# DeepID's 60 patch nets, each with its own softmax. It takes aligned faces.
data:
  size: 112
augment: {colour: 0.2, grey: 0.1, blur: 0.1, erase: 0.1}
backbone:
  name: deepid
  dim: 160
  patches: 60
head:
  name: softmax
optim:
  name: muon
  lr: 0.05
  weight_decay: 0.1
  head_rate: 3
  clip: null  # one norm over all the nets would tie them together
train:
  batch_size: 128
  epochs: 20
