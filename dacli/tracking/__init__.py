"""Planned tracking: plan a round, track it in batches on the workers, and repeat."""
