# F2C with a post-norm IResNet-50, for a set like WebFace42M. Its accuracy at that scale has not been measured.
base: ms1mv3
