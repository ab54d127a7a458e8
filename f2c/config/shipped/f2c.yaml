# F2C with partners, on faces. The other methods' configs differ from it only where the method does.
base: faces
head:
  scheme: partners
