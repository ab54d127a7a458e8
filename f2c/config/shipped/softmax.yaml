base: faces
head:
  name: softmax
