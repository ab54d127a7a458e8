"""Protocols and metrics. A protocol names the images to embed, and scores their embeddings."""
