"""The packed format: reading it, writing it, and views of it."""
