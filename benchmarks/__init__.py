"""Figures of speed and accuracy. Run one as `python -m benchmarks.NAME`."""
