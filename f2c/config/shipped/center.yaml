base: faces
head:
  name: center
  lambda: 0.001
