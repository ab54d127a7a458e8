# UP's first stage: a softmax over the base identities. `up_stage2` adds the novel ones.
base: faces
head:
  name: up
