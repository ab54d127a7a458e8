# F2C as published: two mixed views, two features to a slot, and the hard-negative term.
base: faces
head:
  scheme: published
  depth: 2
  identity_share: 0.9
  margin: {name: cosface, scale: 16, margin: 0.2}
