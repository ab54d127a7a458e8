"""Side-by-side timings, on a CPU or a GPU: `python -m tools.benchmark --help`."""
