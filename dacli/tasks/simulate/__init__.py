"""The tasks that simulate data with a known ground truth."""
