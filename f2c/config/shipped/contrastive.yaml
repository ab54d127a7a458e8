base: faces
head:
  name: contrastive
  lambda: 0.02
  identity_share: 0.1
