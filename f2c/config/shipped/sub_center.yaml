base: faces
head:
  name: sub_center
