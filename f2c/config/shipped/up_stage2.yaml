# UP's second stage: give it the base and the novel identities, and init= the first stage's folder.
# The rates are low, because a net that fits each novel person's one image no longer knows their others.
base: up
optim:
  lr: 1e-4
  head_rate: 300
train:
  images: 40000
