base: faces
head:
  name: partial_fc
  margin: {name: cosface, scale: 24, margin: 0.2}
  lr: 0.1
  weight_decay: 0.01
