# A baseline: the settings of arcface_torch's configs/glint360k_r50.py, on 8 GPUs.
base: arcface_torch_ms1mv3
head:
  margin: {name: cosface, margin: 0.4}
optim:
  weight_decay: 1e-4
