# What `f2c demo` trains: cartoon faces, in about a minute.
base: glyphs
augment:
  mirror: true
train:
  images: 100000
