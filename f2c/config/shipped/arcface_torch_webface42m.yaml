# A baseline: the settings of arcface_torch's configs/wf42m_pfc02_8gpus_r50_bs4k.py.
base: arcface_torch_ms1mv3
head:
  sample_rate: 0.2
  margin: {name: cosface, margin: 0.4}
optim:
  lr: 0.4
  warmup: 0.1
train:
  batch_size: 4096
