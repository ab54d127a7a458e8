"""From a packed dataset to the batches of a run."""
