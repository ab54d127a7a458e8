"""Stored embeddings, and naming people from an index of them."""
