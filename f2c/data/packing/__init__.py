"""From sources of labelled images to a packed dataset."""
