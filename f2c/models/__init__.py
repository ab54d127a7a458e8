"""Trained nets: their files, and embedding images with them."""
