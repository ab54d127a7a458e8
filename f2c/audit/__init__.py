"""Finding a dataset's duplicates, wrong labels and split identities."""
