"""Measurements beside peers. Run each with `python -m benchmarks.NAME`."""
