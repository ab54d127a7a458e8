# A baseline: the settings of arcface_torch's configs/wf42m_pfc03_40epoch_8gpu_vit_t.py.
base: arcface_torch_webface42m
backbone:
  name: vit_t
  drop_path: 0.05
  mask: 0
head:
  sample_rate: 0.3
optim:
  name: adamw
  lr: 1e-3
  weight_decay: 0.1
  warmup: 0.1
train:
  epochs: 40
