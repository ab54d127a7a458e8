# F2C with a ViT, under arcface_torch's AdamW settings. Its accuracy at a large scale has not been measured.
base: ms1mv3
backbone:
  name: vit_t
optim:
  name: adamw
  lr: 1e-3
  weight_decay: 0.1
  warmup: 0.1
train:
  epochs: 40
