"""Which pairs of images a test scores, and the files that list them."""
